"""Batches on a GPU. Without one, the tests against stand-ins for CUDA still run."""

import ctypes
import gc
import os
import signal
import time
from itertools import islice, pairwise

import numpy as np
import pytest
import torch

from mploader import Dataset, Loader, text
from mploader.runtime.session import Session
from mploader.torch import DataLoader
from mploader.torch import output as torch_output
from mploader.torch.cuda import CudaRuntime, Transfers
from mploader_workers.transport.memory import Mapping
from support import exact, python, read, script
from support.ranks import torchrun

needs_cuda = pytest.mark.hardware(torch.cuda.is_available(), reason="needs a CUDA device")
MIB = 1 << 20


class LateDevice:
    """A stand-in for CUDA whose copies read their source's address only `lag` events later."""

    def __init__(self, lag, can_register=True):
        self.lag, self.can_register = lag, can_register
        self.registered, self.staged, self.queue, self.events = set(), 0, [], []

    def claim_thread(self):
        pass

    def register(self, address, size):
        if not self.can_register:
            raise RuntimeError("not supported")
        assert address not in self.registered
        self.registered.add(address)

    def unregister(self, address):
        self.registered.remove(address)

    def stage(self, tensor):
        self.staged += 1
        return tensor.clone()

    def copy(self, tensor):
        target = torch.full_like(tensor, -1)
        self.queue.append((target, tensor.data_ptr()))
        return target

    def event(self):
        event, self.queue = LateEvent(self.queue), []
        self.events.append(event)
        if len(self.events) > self.lag:
            self.events.pop(0).synchronize()
        return event

    def hand_over(self, copies, event):
        pass


class LateEvent:
    def __init__(self, copies):
        self.copies = copies

    def query(self):
        return not self.copies

    def synchronize(self):
        for target, address in self.copies:
            ctypes.memmove(target.data_ptr(), address, target.nbytes)
        self.copies = []


IMAGES = Dataset.range(400).map(lambda i: np.full(1 << 16, i, np.int32)).batch(4)


def is_intact(batches):
    numbers = torch.cat([torch.stack([batch.amin(1), batch.amax(1)], 1) for batch in batches])
    return numbers.tolist() == [[i, i] for i in range(400)]


@pytest.mark.parametrize("can_register", [True, False])
def test_a_lease_is_held_until_its_copy_has_passed(can_register, monkeypatch, caplog):
    device = LateDevice(lag=7, can_register=can_register)
    monkeypatch.setattr(torch_output, "torch_output", lambda _: torch_output.CudaOutput(device))
    with Loader(IMAGES, 2, output="torch", device="cuda") as loader:
        batches = list(loader)
        assert bool(device.registered) == can_register
    assert is_intact(batches)
    assert (device.staged == 0) == can_register
    assert caplog.text.count("cannot be pinned") == (not can_register)
    del loader
    gc.collect()
    assert not device.registered


@needs_cuda
def test_checksums_on_the_gpu_while_the_copy_stream_is_delayed():
    with Loader(IMAGES, 2, output="torch", device="cuda", memory="16MiB") as loader:
        stream, seen = Session.of(loader).settings.output._runtime.stream, []
        for batch in loader:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
            assert batch.is_cuda
            seen.append(torch.stack([batch.amin(1), batch.amax(1)], 1))
    assert is_intact(seen)


@needs_cuda
def test_workers_never_open_the_gpu_and_pin_memory_pins():
    torch.zeros(1, device="cuda")
    assert read(Dataset.range(1).map(lambda _: torch.cuda.is_available()), 1) == [False]
    assert all(
        batch.is_pinned() for batch in DataLoader(range(8), 2, num_workers=1, pin_memory=True)
    )


def copies_after_a_failed_registration(runtime):
    """The last starts in the part of a ring that was registered, and ends past it."""
    mappings, fds = zip(*(Mapping.create(8 * MIB) for _ in range(2)), strict=True)
    for fd in fds:
        os.close(fd)
    rings, transfers = [mapping.bytes() for mapping in mappings], Transfers(runtime)
    for ring in rings:
        ring[:] = 7
    copies = [transfers.start(torch.from_numpy(rings[0][:MIB]))]
    runtime.can_register = False
    copies += [transfers.start(torch.from_numpy(ring[: 3 * MIB])) for ring in reversed(rings)]
    transfers.seal().synchronize()
    return copies, rings


def test_no_tensor_is_staged_from_a_ring_that_is_partly_registered():
    device = LateDevice(lag=0)
    copies, _rings = copies_after_a_failed_registration(device)
    assert all((copy == 7).all() for copy in copies)
    assert device.staged == 2 and not device.registered


@needs_cuda
def test_copies_go_on_after_a_registration_has_failed():
    class Refusing(CudaRuntime):
        can_register = True

        def register(self, address, size):
            super().register(address if self.can_register else 0, size)

    copies, _ = copies_after_a_failed_registration(Refusing(torch.device("cuda")))
    assert all((copy == 7).all() for copy in copies)


def on_gpu(dataset, workers=2, **options):
    return Loader(dataset, workers, output="torch", device="cuda", **options)


def slowly_growing(index):
    """Each needs new memory, in the rings and on the device."""
    time.sleep(0.05)
    return np.full((index + 1) << 19, index, np.int32)


def capture_doubling(seconds=0.0, stream=None, during=lambda: None):
    values, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        values *= 2
        during()
        time.sleep(seconds)
    graph.replay()
    assert values.tolist() == [2] * 4


def are_in_order(batches):
    return [torch.aminmax(batch) for batch in batches] == [(i, i) for i in range(len(batches))]


class Growing:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return slowly_growing(index)


@needs_cuda
@pytest.mark.parametrize("kind", ["Loader", "pin_memory"])
def test_a_graph_is_captured_while_the_loader_reads_ahead(kind):
    if kind == "Loader":
        steps = iter(on_gpu(Dataset.from_source(Growing())))
    else:
        steps = iter(DataLoader(Growing(), None, num_workers=2, pin_memory=True))
    batches = []
    for batch in steps:
        batches.append(batch)
        capture_doubling(0.03)
    assert len(batches) == 16 and are_in_order(batches)


@needs_cuda
def test_a_graph_is_captured_on_any_of_torchs_streams():
    def slow(index):
        time.sleep(0.04)
        return np.full(1000, index)

    batches = []
    for batch in on_gpu(Dataset.range(40).map(slow), 1):
        batches.append(batch)
        capture_doubling(0.04, torch.cuda.Stream())
    assert are_in_order(batches)


@needs_cuda
def test_a_loader_is_collected_while_a_graph_is_captured():
    loaders = [on_gpu(IMAGES)]
    assert is_intact(list(loaders[0]))
    capture_doubling(0.2, during=lambda: (loaders.clear(), gc.collect()))


@needs_cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_the_step_may_run_on_a_stream_of_its_own(workers):
    with on_gpu(IMAGES, workers, memory="16MiB") as loader, torch.cuda.stream(torch.cuda.Stream()):
        seen = []
        for batch in loader:
            torch.cuda._sleep(5_000_000)  # The batch is dropped long before it is read.
            seen.append(torch.stack([batch.amin(1), batch.amax(1)], 1))
        assert is_intact(seen)


@needs_cuda
@pytest.mark.parametrize("start_method", ["forkserver", "fork"])
def test_batches_are_intact_through_a_crash_a_resize_and_a_resume(start_method):
    with on_gpu(IMAGES, memory="16MiB", start_method=start_method) as loader:
        steps = iter(loader)
        batches = list(islice(steps, 20))
        os.kill(loader.worker_pids[0], signal.SIGKILL)
        for workers in (2, 4, 0):
            loader.resize(workers)
            batches += islice(steps, 20)
        state = loader.state_dict()
    with on_gpu(IMAGES, 3, start_method=start_method) as loader:
        loader.load_state_dict(state)
        assert is_intact([*batches, *loader])


@needs_cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_unusual_values_reach_the_gpu(workers):
    def make(_):
        wide = torch.arange(90_000.0).reshape(300, 300)
        dtypes = torch.bfloat16, torch.bool, torch.complex64, torch.uint16
        odd = wide.T, wide[::2, 1:], wide.numpy()[::-1], np.float32(3), torch.empty(0, 2)
        return [*map(wide.to, dtypes), *odd, torch.eye(2).to_sparse()]

    dataset = Dataset.range(1).map(make)
    (got,), (expected,) = on_gpu(dataset, workers), read(dataset, 0, output="torch")
    assert all(value.is_cuda for value in got)
    assert exact([value.cpu().to_dense() for value in got]) == exact(
        [value.to_dense() for value in expected]
    )


@needs_cuda
def test_memory_on_the_gpu_stays_flat_and_is_given_back():
    gc.collect()
    before = torch.cuda.memory_allocated()
    with on_gpu(IMAGES.repeat(), memory="16MiB") as loader:
        held = [torch.cuda.memory_allocated() - before for _ in islice(loader, 3000)]
    assert max(held) <= 32 * MIB
    del loader
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@needs_cuda
def test_a_compiled_step_with_cuda_graphs_trains_as_on_ready_batches():
    def row(index):
        return np.random.default_rng(index).random(4096, np.float32)

    def losses(batches):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = torch.nn.Linear(4096, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        loss_of = torch.compile(lambda x: (model(x) - 1).square().mean(), backend="cudagraphs")
        for batch in batches:
            optimizer.zero_grad()
            (loss := loss_of(batch)).backward()
            optimizer.step()
            yield loss.item()

    batches = Dataset.range(64 * 40).map(row).batch(64)
    assert list(losses(on_gpu(batches))) == list(losses(torch.tensor(x).cuda() for x in batches))


@needs_cuda
def test_flash_attention_keeps_packed_documents_apart():
    from torch.nn.attention.varlen import varlen_attn

    documents = Dataset.range(20).map(lambda i: np.arange(3 + i * 5) + i)
    packed = documents.pack(256).batch(2).map(lambda rows: text.to_causal_lm(rows, varlen=True))
    table = torch.randn(200, 2, 64, device="cuda", dtype=torch.bfloat16)
    for batch in on_gpu(packed):
        x, bounds = table[batch["input_ids"][0]], batch["cu_seq_lens_q"]
        longest = batch["max_length_q"]
        got = varlen_attn(x, x, x, bounds, batch["cu_seq_lens_k"], longest, longest)
        for start, stop in pairwise(bounds.tolist()):
            alone = x[start:stop].transpose(0, 1).float()
            expected = torch.nn.functional.scaled_dot_product_attention(alone, alone, alone)
            assert torch.allclose(got[start:stop].transpose(0, 1).float(), expected, atol=0.03)


@needs_cuda
@pytest.mark.parametrize(("backend", "size"), [("nccl", 1), ("gloo", 2)])
def test_ranks_train_on_finite_lanes_and_resume(backend, size, tmp_path):
    """NCCL allows one rank for each GPU, so two ranks share theirs through Gloo."""
    source = f"""
        from itertools import islice
        import numpy as np, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from mploader import Dataset, Loader

        torch.cuda.set_device(0)
        dist.init_process_group("{backend}")
        rows = Dataset.range(800).filter(lambda i: i % 7).map(lambda i: np.full(4096, i, np.float32))
        batches = rows.batch(4).lanes(4)
        def loader():
            return Loader(batches, 1, distributed=True, output="torch", device="cuda", remainder="pad")

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 1).cuda())
        seen = torch.zeros(800, device="cuda")
        def train(loader, steps):
            for batch in islice(loader, steps):
                model(batch).sum().backward()
                seen[batch[:, -1].long()] += not loader.padding

        with loader() as first:
            train(first, 30)
            first.state_dict(gather=True)
            dcp.save({{"loader": first}}, checkpoint_id="{tmp_path}/saved")
        with loader() as second:
            dcp.load({{"loader": second}}, checkpoint_id="{tmp_path}/saved")
            train(second, None)
        dist.all_reduce(seen)
        print(seen.tolist() == [i % 7 > 0 for i in range(800)], flush=True)
        dist.destroy_process_group()
    """
    assert torchrun(size, script(tmp_path, source)).stdout.count("True") == size


@needs_cuda
def test_jax_arrays_on_the_gpu_are_intact(tmp_path):
    source = """
        import numpy as np
        from mploader import Dataset, Loader
        rows = Dataset.range(2000).map(lambda i: (np.full(1 << 16, i, np.int32), i)).batch(4)
        kept = list(Loader(rows, 2, output="jax", device="gpu:0", memory="16MiB"))
        print(kept[0][0].device.platform, all((x == n[:, None]).all() for x, n in kept), kept[-1][1][-1])
    """
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert python(script(tmp_path, source), env=env).stdout.split() == ["gpu", "True", "1999"]
