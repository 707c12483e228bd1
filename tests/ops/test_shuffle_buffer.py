"""The shuffle buffer, which works on whole runs, against one that takes an element at a time."""

import json

import numpy as np
import pytest

from mploader import Dataset, Loader
from mploader.data.columns.convert import to_columns
from mploader.data.columns.types import Rows
from mploader.graph import Chunk
from mploader.ops.shuffle.buffer import _Buffer
from mploader.order.hashing import digest, permute
from support import plain, through_json


def one_by_one(count, size, seed):
    held, out = list(range(min(size, count))), []
    sweep = permute(np.arange(size), size, digest(seed, -1))
    for step, number in enumerate(range(size, count)):
        slot = sweep[step // 4 % size] if step % 4 == 3 else digest(seed, step) % size
        out.append(held[slot])
        held[slot] = number
    return out + [held[i] for i in permute(np.arange(len(held)), len(held), digest(seed, -2))]


def element(number):
    """Its fields change their kind on the way, so that other slots take over."""
    return {
        "same": number,
        "longer": np.full(2 + number // 900, number),
        "other": number if number < 1400 else str(number),
    }


@pytest.mark.parametrize("size", [1, 5, 300, 1999, 5000])
@pytest.mark.seeds(2)
def test_runs_of_any_length_give_the_order_of_single_elements(size, seed):
    count, rng = 2000, np.random.default_rng(seed)
    cuts = np.unique([1, 2, *rng.integers(1, count, 12)])
    buffer, chunks = _Buffer(size, seed, 0), []
    for numbers in np.split(np.arange(count), cuts):
        column = to_columns(Rows(list(map(element, numbers.tolist()))))
        chunks.append(buffer.swap(Chunk(column, numbers.view(np.uint64) * 3, numbers)))
    chunks += buffer.drain(1 << 12)
    expected = one_by_one(count, size, seed)
    rows = [row for chunk in chunks for row in chunk.column.rows()]
    assert plain(rows) == plain(list(map(element, expected)))
    assert np.concatenate([chunk.origins for chunk in chunks]).tolist() == expected
    assert (np.concatenate([chunk.keys for chunk in chunks]) // 3).tolist() == expected
    assert buffer.records == 0


@pytest.mark.parametrize("size", [10, 1500])
def test_a_state_does_not_depend_on_how_many_anchors_a_run_holds(size, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(12_000)))
    dataset, states = Dataset.from_text(tmp_path / "a.txt").shuffle(size), []
    steps = [1, 1054, 1055, 3102, 3103, 7500, 7501, 11_995]
    for memory in ("1GB", "20kB"):
        with Loader(dataset, 0 if memory == "1GB" else 1, memory=memory) as loader:
            whole, own = [], []
            for step, line in enumerate(loader, 1):
                whole.append(line)
                own += [through_json(loader.state_dict())] if step in steps else []
        states.append(own)
    assert json.dumps(states[0]) == json.dumps(states[1])
    with Loader(dataset, 0) as resumer:
        for step, state in zip(steps, states[0], strict=True):
            resumer.load_state_dict(state)
            assert list(resumer) == whole[step:]
