"""Text in Arrow's arrays, repeated or not, behaves as a list of the same values does."""

import pickle
import random
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset
from mploader.data.columns.convert import concat
from mploader.data.columns.from_arrow import from_arrow
from support import read

AWKWARD = ["", "é", "\U0001f600", "a\nb", "x" * 300, "\0", None]


def random_texts(rng, as_bytes):
    words = [f"w{n}" for n in range(rng.choice([1, 30, 10**4]))] + AWKWARD[: rng.randint(0, 7)] * 9
    texts = rng.choices(words, k=rng.choice([1, 40, 300, 1200]))
    return [text if text is None or not as_bytes else text.encode() for text in texts]


@pytest.mark.seeds(40)
def test_any_steps_give_what_they_do_on_a_list(seed, monkeypatch):
    rng, as_bytes = random.Random(seed), seed % 5 == 0
    kind, made = pa.binary() if as_bytes else pa.string(), []
    for texts in [random_texts(rng, as_bytes) for _ in range(4)]:
        array = pa.array(texts, kind)
        made.append((from_arrow(array.dictionary_encode() if rng.random() < 0.5 else array), texts))
    if seed % 2:  # Without it, objects are made in another way.
        monkeypatch.delitem(sys.modules, "pandas", raising=False)
    for _ in range(25):
        (column, texts), step = (
            rng.choice(made),
            rng.choice(["send", "send", "slice", "take", "join"]),
        )
        if step == "send":
            column = pickle.loads(pickle.dumps(column, 5))
        elif step == "slice":
            start, stop = sorted(rng.choices(range(len(texts) + 1), k=2))
            column, texts = column.slice(start, stop), texts[start:stop]
        elif step == "take" and texts:
            rows = rng.choices(range(len(texts)), k=rng.choice([0, 3, 700]))
            column, texts = column.take(np.array(rows, np.int64)), [texts[row] for row in rows]
        elif step == "join":
            other, more = rng.choice(made)
            column, texts = concat([column, other]), texts + more
        made.append((column, texts))
        assert len(column) == len(texts) and column.rows() == texts == column.array.to_pylist()
        if count := len(texts) // 3:
            batches = pickle.loads(pickle.dumps(column.slice(0, 3 * count).stack(3), 5))
            rows = batches.take(np.arange(count)[::-1]).slice(0, count).rows()
            assert [row.tolist() for row in rows[::-1]] == [
                texts[3 * n : 3 * n + 3] for n in range(count)
            ]
            assert rows[0].dtype == object and rows[0].flags.writeable


@pytest.mark.parametrize("workers", [0, 1])
def test_a_repeated_text_becomes_an_object_once_in_a_run(workers, tmp_path):
    sites = [f"site-{n * n % 101}" for n in range(8192)]
    pq.write_table(pa.table({"site": sites, "tags": [[s, s] for s in sites]}), tmp_path / "a")
    batches = read(Dataset.from_parquet(tmp_path / "a").ragged_batch(1024), workers)
    got = [site for batch in batches for site in batch["site"]]
    assert got == sites == [tag for batch in batches for tag in batch["tags"].values[::2]]
    assert len(set(map(id, got))) == len(set(sites))
