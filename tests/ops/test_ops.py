"""What the battery's integers do not show: structure, specs, and refusals."""

import collections
import pickle
import random

import numpy as np
import pytest
from scipy import sparse

import mploader
from mploader import Dataset, Loader
from mploader.graph import Chunk, Context
from mploader.graph.context import Execution
from mploader.graph.measuring.chunk_sizing import Limits
from mploader.graph.numbering import number_ops
from mploader.ops.sequences import pieces
from support import exact, plain, read

both_ways = pytest.mark.parametrize("workers", [0, 2])
Pair = collections.namedtuple("Pair", "left right")


@both_ways
def test_flat_map_nested_over_dicts_and_empty_inner_datasets(workers):
    outer = Dataset.from_tensor_slices({"value": [5, 6, 7], "times": [[2, 0], [0, 0], [1, 1]]})
    dataset = outer.flat_map(
        lambda row: Dataset.from_tensor_slices(row["times"]).flat_map(
            lambda times: Dataset.from_tensors(row["value"]).repeat(times)
        )
    )
    assert plain(read(dataset, workers)) == [5, 5, 7, 7]


@both_ways
def test_sparse_arrays_stay_sparse(workers):
    dense = np.arange(24).reshape(4, 6) * (np.arange(24).reshape(4, 6) % 5 == 0)
    rows = Dataset.from_tensor_slices(sparse.csr_array(dense))
    assert rows.element_spec.sparse
    cubes = read(rows.batch(2).batch(2), workers)
    assert np.array_equal(cubes[0].toarray(), dense.reshape(2, 2, 6))
    for dataset in [rows.batch(3).unbatch(), rows.batch(3).flat_map(Dataset.from_tensor_slices)]:
        got = read(dataset, workers)
        assert all(map(sparse.issparse, got))
        assert [row.toarray().tolist() for row in got] == dense.tolist()


@both_ways
def test_zip_keeps_its_nesting_and_stays_ended(workers):
    odd = Dataset.range(5).filter(lambda x: x % 2)
    with Loader(Dataset.zip(Pair({"a": odd}, (Dataset.range(9),))), workers) as loader:
        elements = iter(loader)
        got = list(elements)
        assert [next(elements, "end") for _ in range(3)] == ["end"] * 3
    assert got == [Pair({"a": 1}, (0,)), Pair({"a": 3}, (1,))]
    assert type(got[0]) is Pair


def test_unbatch_refuses_when_built_if_the_spec_tells():
    with pytest.raises(
        ValueError, match=r"^unbatch .* of range, .*shape=\(\), dtype=int64.*scalar"
    ):
        Dataset.range(3).unbatch()
    with pytest.raises(ValueError, match=r"^rows .* of pairs, .*element\[1\]: it is a scalar"):
        Dataset.from_tensors((np.arange(3), 1), name="pairs").unbatch(name="rows")
    with pytest.raises(ValueError, match=r"\[0\] has 3 and element\[1\] has 4"):
        Dataset.from_tensors((np.arange(3), np.arange(4))).unbatch()


@both_ways
def test_unbatch_refuses_unequal_sizes_when_it_meets_them(workers):
    dataset = Dataset.zip(Dataset.range(6).batch(3), Dataset.range(5).batch(3)).unbatch()
    with Loader(dataset, workers) as loader:
        elements = iter(loader)
        assert [next(elements) for _ in range(3)] == [(0, 0), (1, 1), (2, 2)]
        with pytest.raises(ValueError, match=r"has 3 and .* has 2"):
            next(elements)


def test_element_spec_runs_nothing_where_the_ops_can_tell(calls):
    rows = Dataset.from_tensor_slices(
        {"x": np.zeros((9, 2), np.float32), "name": list("abcdefghi")}
    )
    spec = rows.filter(calls).batch(4, drop_remainder=True).element_spec
    assert (spec["x"].shape, spec["x"].dtype, spec["name"].dtype) == ((4, 2), np.float32, object)
    assert rows.batch(4).element_spec["x"].shape == (None, 2)
    assert rows.batch(4).unbatch().element_spec == rows.element_spec
    assert calls.values == []


def test_element_spec_after_a_function_is_from_the_first_element():
    rows = Dataset.range(1, 9).map(lambda n: np.ones(n, np.int8))
    assert (rows.element_spec.shape, rows.element_spec.dtype) == ((1,), np.int8)
    assert rows.padded_batch(2).element_spec.shape == (None, None)


@pytest.mark.parametrize(
    ("error", "build"),
    [
        (ValueError, lambda d: Dataset.choose_from_datasets([], d)),
        (TypeError, lambda d: Dataset.choose_from_datasets([d], [0])),
        (TypeError, lambda d: Dataset.choose_from_datasets([d], Dataset.from_tensors(0.0))),
        (TypeError, lambda d: Dataset.choose_from_datasets([d], d.batch(1))),
        (TypeError, lambda d: list(Dataset.choose_from_datasets([d], d.map(float)))),
        (ValueError, lambda d: list(Dataset.choose_from_datasets([d], d))),
        (ValueError, lambda d: Dataset.sample_from_datasets([d, d], [1])),
        (ValueError, lambda d: Dataset.sample_from_datasets([d, d], [1, -1])),
        (ValueError, lambda d: Dataset.sample_from_datasets([d], [float("nan")])),
        (ValueError, lambda d: d.repeat().shuffle()),
        (ValueError, lambda d: d.batch(0)),
        (TypeError, lambda d: d.batch(2.5)),
        (ValueError, lambda d: d.sleep(-1)),
        (TypeError, lambda d: d.map("len")),
        (TypeError, lambda d: d.apply(list)),
        (TypeError, lambda d: list(d.flat_map(lambda x: x))),
        (TypeError, lambda d: list(d.pack(4))),
        (TypeError, lambda d: list(d.scan(0, lambda state, x: x))),
        (TypeError, lambda d: len(d.filter(bool))),
        (TypeError, lambda d: d.filter(bool)[0]),
        (IndexError, lambda d: d[3]),
        (TypeError, lambda d: Dataset.from_source(iter([]))),
        (TypeError, lambda d: Dataset.from_generator(iter([]))),
        (ValueError, lambda d: d.bucket_by_sequence_length(len, [2], [1])),
        (ValueError, lambda d: list(d.batch(2).padded_batch(2, padding_values=0.5))),
        (mploader.SourceError, lambda d: Dataset.list_files("/no/such/*.file")),
    ],
)
def test_bad_arguments_are_refused(error, build):
    with pytest.raises(error):
        build(Dataset.range(3))


def test_full_shuffle_of_a_stream_asks_for_a_buffer():
    with pytest.raises(ValueError, match=r"filter\(bool\).*buffer_size"):
        Dataset.range(3).filter(bool).map(int).shuffle()


@both_ways
def test_batch_names_the_field_the_shapes_and_the_element(workers):
    rows = Dataset.range(8).map(lambda i: {"ok": i, "x": np.zeros(2 + (i == 6))})
    with pytest.raises(ValueError, match=r"element\['x'\]: shapes \(2,\) and \(3,\).*element 6"):
        read(rows.batch(4), workers)
    with pytest.raises(ValueError, match=r"keys \['a'\].*keys \['b'\].*element 1"):
        read(Dataset.from_source([{"a": 1}, {"b": 1}]).batch(2), workers)


def test_what_batch_makes_of_each_kind_of_leaf():
    rows = [
        {"n": 1, "text": "a", "list": [1, 2], "maybe": None, "huge": 2**63, "f": np.float16(1)},
        {"f": np.float16(2), "n": 2.5, "text": "bc", "list": [3, 4], "maybe": "d", "huge": -1},
    ]
    expected = {
        "n": np.array([1, 2.5]),
        "text": np.array(["a", "bc"], object),
        "list": np.array([[1, 2], [3, 4]]),
        "maybe": np.array([None, "d"], object),
        "huge": np.array([2**63, -1], object),
        "f": np.array([1, 2], np.float16),
    }
    assert exact(list(Dataset.from_source(rows).batch(2))) == exact([expected])


def test_a_batch_has_the_dtype_of_its_own_elements_only():
    batches = list(Dataset.from_source([1] * 50 + [0.5] + [1] * 49).batch(2))
    assert [index for index, batch in enumerate(batches) if batch.dtype != np.int64] == [25]


def test_choices_are_replayed_once_and_not_for_every_split(calls):
    choices = Dataset.range(20_000).map(calls).map(lambda i: i % 3 % 2)
    dataset = Dataset.choose_from_datasets([Dataset.range(10**6), Dataset.range(10**6)], choices)
    assert "replicated" in dataset.explain()
    assert len(read(dataset, 2)) == 20_000
    assert len(calls.values) <= 3 * 2 * 20_000


def test_sleep_delays_each_element(monkeypatch):
    naps = []
    monkeypatch.setattr("time.sleep", naps.append)
    assert plain(list(Dataset.range(2).sleep(1500).apply(mploader.sleep(10)))) == [0, 1]
    assert sorted(naps) == [1e-5, 1e-5, 0.0015, 0.0015]


def test_list_files_is_sorted_recursive_and_without_folders(tmp_path):
    (tmp_path / "sub.txt").mkdir()
    for name in ["b.txt", "a[1].txt", "sub.txt/c.txt"]:
        (tmp_path / name).touch()
    found = Dataset.list_files([f"{tmp_path}/**/*.txt", tmp_path / "a[1].txt"])
    assert list(found) == [f"{tmp_path}/{name}" for name in ["a[1].txt", "b.txt", "sub.txt/c.txt"]]


def test_from_source_prefers_getitems():
    class Source(list):
        def __getitems__(self, indices):
            return [f"many {index}" for index in indices]

    assert list(Dataset.from_source(Source("ab"))) == ["many 0", "many 1"]


def test_indexing_agrees_with_iteration():
    dataset = Dataset.range(50).shuffle().random_map(lambda x, rng: x + rng.random()).batch(4)
    assert exact([dataset[i] for i in range(len(dataset))]) == exact(list(dataset))
    assert exact(dataset[-1]) == exact(dataset[12])


@both_ways
def test_a_generator_runs_once_per_epoch_and_may_reuse_its_buffer(workers, calls):
    def count():
        calls("start")
        buffer = np.zeros(2)
        for buffer[:] in range(50):
            yield buffer

    with Loader(Dataset.from_generator(count).map(lambda row: row[0]), workers) as loader:
        assert [list(loader), list(loader)] == [list(range(50))] * 2
    assert calls.values == ["start"] * 2


@both_ways
def test_cache_computes_once_and_holds_its_input_at_epoch_0(workers, calls):
    cached = Dataset.range(30).shuffle().map(calls).map(lambda x: np.array([x])).cache()
    with Loader(cached.random_map(lambda row, rng: (row, rng.random())), workers) as loader:
        first = list(loader)
        rows = [int(row[0]) for row, _ in first]
        for row, _ in first:
            row[:] = -1
        second = list(loader)
    assert [int(row[0]) for row, _ in second] == rows
    assert not {draw for _, draw in first} & {draw for _, draw in second}
    assert sorted(calls.values) == list(range(30))


def test_pack_of_dicts_and_bucket_padded_to_its_boundary():
    pairs = Dataset.from_source([{"a": [1, 2], "b": [3]}, {"a": [4], "b": [5, 6]}]).pack(3)
    assert plain(next(iter(pairs))) == {
        "a": [1, 2, 4], "a_segment_ids": [1, 1, 2], "a_positions": [0, 1, 0],
        "b": [3, 5, 6], "b_segment_ids": [1, 2, 2], "b_positions": [0, 0, 1],
    }  # fmt: skip
    rows = Dataset.from_source([[1], [2, 2, 2], [3]])
    buckets = rows.bucket_by_sequence_length(len, [3, 6], [2, 2, 2], pad_to_bucket_boundary=True)
    assert plain(list(buckets)) == [[[1, 0], [3, 0]], [[2, 2, 2, 0, 0]]]


def test_a_long_chain_of_concatenations():
    dataset = Dataset.range(1)
    for start in range(1, 1200):
        dataset = dataset.concatenate(Dataset.range(start, start + 1))
    assert plain(read(dataset.map(int), 1)) == list(range(1200))


@pytest.mark.parametrize("error", [KeyError("no such batch"), SystemExit(3)])
def test_a_source_with_only_getitems_shows_the_error_of_that(error):
    class Source(list):
        def __getitems__(self, indices):
            raise error

        def __getitem__(self, index):
            raise NotImplementedError

    with pytest.raises((KeyError, mploader.FunctionError), match=r"no such batch|SystemExit: 3"):
        list(Dataset.from_source(Source("ab")))


@pytest.mark.seeds(30)
def test_pack_gives_the_same_rows_by_the_column_and_one_by_one(seed, monkeypatch, erratic_sizes):
    rng = random.Random(seed)
    form = rng.choice([list, np.array, lambda x: np.array([x, x], np.float32).T])
    sequence = lambda: form(list(range(1, rng.choice([1, 2, 4, 4, 12]))))
    element = rng.choice([sequence, lambda: {"a": sequence(), "b": sequence()}])
    rows = Dataset.from_source([element() if rng.random() < 0.97 else "bad" for _ in range(60)])
    packed = rows.pack(5, overflow="split").ignore_errors()
    dataset = packed.random_map(lambda row, draws: (row, draws.random()))
    with Loader(dataset, 0) as loader:
        by_the_column = [(exact(row), loader.state_dict()) for row in loader]
    monkeypatch.setattr(pieces, "_ragged_fields", lambda column: None)
    with Loader(dataset, 0) as loader:
        assert [(exact(row), loader.state_dict()) for row in loader] == by_the_column


def test_positions_do_not_grow_with_what_has_been_packed():
    root = Dataset.range(9000).map(lambda x: [1] * (x % 4)).pack(50)._node
    execution = Execution(limits=Limits(one_at_a_time=True))
    chunks = Context.of_epoch(0, 0, number_ops(root), execution).open(root)
    sizes = [len(pickle.dumps(chunk.positions)) for chunk in chunks if isinstance(chunk, Chunk)]
    assert max(sizes) < 2 * max(sizes[:5])
