"""Tensors through the rings, `output=` and `device=`."""

import collections
import functools
import os

import numpy as np
import pytest
import torch

from mploader import Dataset, Loader
from mploader_workers.transport.memory import Mapping
from support import exact, python, read, script


class OwnBatch:
    def __init__(self, rows):
        self.tensor = torch.stack(rows)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64, torch.uint16]
)
def test_tensors_of_any_dtype_arrive_as_views_of_the_rings(dtype):
    rows = Dataset.range(8).map(lambda i: torch.full((200, 200), float(i % 2)).to(dtype))
    both = Dataset.zip(rows.batch(4), rows.batch(4, collate=OwnBatch), rows)
    for (batch, own, row), (expected, _, first) in zip(read(both, 1), both, strict=True):
        for got, want in [(batch, expected), (own.tensor, expected), (row, first)]:
            assert got.dtype == dtype and torch.equal(got.view(torch.uint8), want.view(torch.uint8))
            assert Mapping.containing(got.data_ptr())


def test_unusual_tensors_survive():
    make = lambda i: [
        torch.ones(2, requires_grad=True),
        torch.eye(3)[:, 1:].T,
        torch.tensor(1j).conj(),
        torch.empty(0, 2),
        torch.eye(2).to_sparse(),
    ]
    (got,) = read(Dataset.range(1).map(make), 1)
    assert got[0].requires_grad and exact(got[:4]) == exact(make(0)[:4])
    assert torch.equal(got[4].to_dense(), torch.eye(2))


@pytest.mark.parametrize("workers", [0, 1])
def test_torch_output(workers):
    element = {
        "x": np.ones(2, ">f4"),
        "n": np.int8(3),
        "list": [np.zeros(1)],
        "text": np.array(["a"]),
        "int": 4,
    }
    expected = {
        "x": torch.ones(2),
        "n": torch.tensor(3, dtype=torch.int8),
        "list": [torch.zeros(1).double()],
    }
    assert exact(read(Dataset.from_source([element]), workers, output="torch")) == exact(
        [element | expected]
    )


def test_devices_that_make_no_sense_are_refused():
    with pytest.raises(ValueError, match="device needs output"):
        Loader(Dataset.range(1), device="cpu")
    with pytest.raises(ValueError, match="output must be"):
        Loader(Dataset.range(1), output="tensorflow")


def test_jax_output_on_a_sharding(tmp_path):
    source = """
        import jax, numpy as np
        from mploader import Dataset, Loader
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "d")
        sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("d"))
        rows = Dataset.range(400).map(lambda i: (np.full(30_000, i, np.float32), i, "name")).batch(4)
        kept = list(Loader(rows, 2, output="jax", device=sharding, memory="4MiB"))
        intact = all(x.sharding == sharding and (x == n[:, None]).all() for x, n, _ in kept)
        print(intact, kept[9][1], kept[0][2][0])
        print(next(iter(Loader(rows, 0, output="jax", device="cpu:1")))[0].device.id)
        try:
            list(Loader(Dataset.range(2**40, 2**40 + 1), 0, output="jax"))
        except ValueError as error:
            print(error)
    """
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    output = python(script(tmp_path, source), env=os.environ | flags).stdout.splitlines()
    assert output[:2] == ["True [36 37 38 39] name", "1"] and "jax_enable_x64" in output[2]


class Fields(dict):
    pass


@pytest.mark.parametrize("workers", [0, 1])
def test_mappings_keep_their_type_and_reach_the_device(workers):
    def make(_):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
        return Fields(a=np.ones(2)), collections.UserDict(b=np.ones(2)), packed

    loader = Loader(Dataset.range(1).map(make), workers, output="torch", device="meta")
    ((fields, user_dict, packed),) = loader
    assert (type(fields), type(user_dict)) == (Fields, collections.UserDict)
    assert fields["a"].is_meta and user_dict["b"].is_meta and packed.data.is_meta
    assert packed.batch_sizes.tolist() == [1, 1]


def test_jax_settings_of_the_consumers_thread_apply_with_workers(tmp_path):
    source = """
        import jax, numpy as np
        from mploader import Dataset, Loader

        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
            print(*{x.dtype for x in Loader(Dataset.from_tensor_slices(np.ones((9, 2))), 1, output="jax")})
    """
    assert python(script(tmp_path, source)).stdout.split() == ["float64"]


@pytest.mark.parametrize("workers", [0, 1])
def test_values_of_any_depth_are_converted(workers):
    def nest(_):
        return functools.reduce(lambda value, _: {"a": [(value, 1)]}, range(1700), np.arange(3))

    (value,) = read(Dataset.range(1).map(nest), workers, output="torch", start_method="fork")
    for _ in range(1700):
        value = value["a"][0][0]
    assert isinstance(value, torch.Tensor)
