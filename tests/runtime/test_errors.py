"""Exceptions in users' functions, things that cannot be pickled, and `ignore_errors`."""

import sys
import threading
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import mploader
from mploader import Dataset, Loader
from support import plain, python, read, script

both_ways = pytest.mark.parametrize("workers", [0, 2])


def raising(make, at=7):
    def decode(x):
        if x == at:
            raise make()
        return x

    return decode


def until_error(dataset, workers, kind=Exception, **options):
    got = []
    with Loader(dataset, workers, **options) as loader, pytest.raises(kind) as caught:
        got.extend(loader)
    return plain(got), caught.value, "".join(traceback.format_exception(caught.value))


@both_ways
def test_an_exception_arrives_in_place_with_its_type_op_element_and_traceback(workers):
    dataset = Dataset.range(3000).map(raising(lambda: KeyError("k"), 2500), name="parse")
    got, error, text = until_error(dataset.filter(bool), workers, KeyError)
    assert (got, error.args) == (list(range(1, 2500)), ("k",))
    assert "in parse, at source element 2500" in text
    assert "raise make()" in text


@both_ways
@pytest.mark.parametrize(
    "place",
    [
        lambda d, f: d.filter(lambda x: f(x) + 1),
        lambda d, f: d.take_while(lambda x: f(x) + 1),
        lambda d, f: d.flat_map(lambda x: [f(x)]),
        lambda d, f: d.batch(5).flat_map(lambda xs: map(f, xs)),
        lambda d, f: d.batch(5).interleave(lambda xs: Dataset.from_source(xs).map(f), 1),
        lambda d, f: Dataset.from_generator(lambda: map(f, d)),
        lambda d, f: d.scan(0, lambda s, x: (s, f(x))),
        lambda d, f: d.batch(1, collate=lambda xs: f(xs[0])),
        lambda d, f: Dataset.zip(d, d.map(f)).map(lambda a, b: a),
        lambda d, f: d.map(f).cache().shuffle(1).concatenate(d),
        lambda d, f: Dataset.choose_from_datasets([d], d.map(f).map(lambda _: 0)),
    ],
)
def test_an_error_is_raised_only_if_it_is_reached(place, workers):
    dataset = place(Dataset.range(20), raising(ZeroDivisionError))
    with Loader(dataset.take(5), workers, start_method="fork") as loader:
        assert list(loader) == list(range(5))
    got, _, _ = until_error(dataset, workers, ZeroDivisionError, start_method="fork")
    assert got in (list(range(7)), list(range(6)))  # A shuffle buffer still holds the last one.


@both_ways
def test_a_loop_may_go_on_after_an_error_and_a_resume_tries_it_again(workers):
    with Loader(Dataset.range(6, 9).map(raising(OSError)), workers) as loader:
        elements = iter(loader)
        assert next(elements) == 6
        pytest.raises(OSError, next, elements)
        state = loader.state_dict()
        assert list(elements) == [8]
        loader.load_state_dict(state)
        pytest.raises(OSError, list, loader)


def test_skipping_cannot_hide_a_generator_that_failed():
    dataset = Dataset.from_generator(lambda: map(raising(OSError), range(99))).skip(50)
    assert "from_generator(<lambda>), at source element 7" in until_error(dataset, 0, OSError)[2]


class Picky(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} gave {code}")
        self.code = code


class Locked(ValueError):
    def __init__(self):
        super().__init__("holding a lock")
        self.lock = threading.Lock()


def test_exceptions_that_pickle_badly_keep_their_type_and_text():
    _, error, _ = until_error(Dataset.range(9).map(raising(lambda: Picky("a", code=4))), 1, Picky)
    assert (str(error), error.code) == ("a gave 4", 4)
    _, error, text = until_error(Dataset.range(9).map(raising(Locked)), 1, Locked)
    assert str(error) == "holding a lock" and "raise make()" in text
    _, error, _ = until_error(Dataset.from_source(["/no/file"]).map(open), 1, FileNotFoundError)
    assert error.filename == "/no/file"


def test_an_exception_whose_class_cannot_be_pickled_keeps_its_text():
    make = lambda: type("Odd", (Exception,), {"lock": threading.Lock()})("very odd")
    _, error, text = until_error(Dataset.range(9).map(raising(make)), 1, mploader.Error)
    assert str(error) == "Odd: very odd" and "raise make()" in text


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_an_exception_class_defined_in_main(tmp_path, method):
    source = f"""
        from mploader import Dataset, Loader
        class Mine(Exception):
            def __init__(self, a, b):
                super().__init__(a + b)
        def fail(x):
            raise Mine(1, 2)
        try:
            list(Loader(Dataset.range(3).map(fail), 1, start_method={method!r}))
        except Mine as error:
            print(error)
    """
    assert python(script(tmp_path, source)).stdout == "3\n"


@both_ways
@pytest.mark.parametrize("make", [StopIteration, lambda: sys.exit(0), GeneratorExit])
@pytest.mark.parametrize("op", ["map", "filter", "flat_map"])
def test_nothing_that_a_function_raises_ends_the_data(op, make, workers):
    fn = raising(make)
    dataset = getattr(Dataset.range(9), op)(lambda x: [fn(x)])
    got, error, _ = until_error(dataset, workers, mploader.Error, start_method="fork")
    assert len(got) == 7 and "cannot end a dataset" in str(error)


def test_a_function_that_cannot_be_pickled_is_named_and_works_under_fork():
    lock = threading.Lock()
    dataset = Dataset.range(3).map(int).map(lambda x: x + lock.locked(), name="guarded").batch(3)
    with pytest.raises(
        mploader.Error, match=r'op guarded cannot be sent.*lock.*start_method="fork"'
    ):
        read(dataset, 1)
    assert plain(read(dataset, 1, start_method="fork")) == [[0, 1, 2]]


def test_an_element_that_cannot_be_pickled_is_named():
    dataset = Dataset.range(900).map(lambda x: threading.Lock() if x == 500 else x, name="opener")
    got, error, _ = until_error(dataset, 2, mploader.Error)
    assert got == list(range(500))
    assert "in opener, at source element 500" in str(error) and "workers=0" in str(error)


class Unreadable:
    def __reduce__(self):
        return int, ("boom",)


def test_an_element_that_cannot_be_unpickled_names_its_op():
    made = Dataset.range(3).map(lambda _: Unreadable(), name="maker").filter(bool)
    with pytest.raises(mploader.PicklingError, match=r"op maker could not be received.*boom"):
        read(made, 1)
    sent = Dataset.range(3).map(lambda _: OnceReadable()).shuffle(2).map(repr, name="reader")
    with pytest.raises(
        mploader.PicklingError, match=r"op reader could not be sent.*boom.*workers=0"
    ):
        read(sent, 1)


class OnceReadable:
    """It gets from a worker to the coordinator, and no further."""

    def __reduce__(self):
        return Unreadable, ()


def test_what_a_worker_cannot_unpickle_is_named_and_works_under_fork():
    held = Unreadable()
    dataset = Dataset.range(3).map(int).map(lambda x: x * bool(held), name="holder").map(abs)
    with pytest.raises(mploader.PicklingError, match=r'^the op holder .*boom.*start_method="fork"'):
        read(dataset, 1)
    assert read(dataset, 1, start_method="fork") == [0, 1, 2]
    with pytest.raises(mploader.PicklingError, match=r"^worker_init holds .*boom"):
        read(Dataset.range(3).map(int), 1, worker_init=lambda _: held)


def flaky(x):
    if x % 10 == 3:
        raise ValueError(f"bad {x}")
    return x


@both_ways
def test_ignore_errors_counts_logs_and_keeps_batches_full(workers, caplog):
    with Loader(Dataset.range(50).map(flaky).ignore_errors(5).batch(9), workers) as loader:
        assert np.array_equal(
            list(loader), np.reshape([x for x in range(50) if x % 10 != 3], (5, 9))
        )
        assert loader.stats().skipped == 5
        assert len(caplog.records) == 5 and "bad 13 (in map(flaky)" in caplog.text
        assert len(list(loader)) == 5


@both_ways
def test_ignore_errors_raises_past_its_limit_even_after_a_resume(workers):
    dataset = Dataset.range(50).map(flaky).ignore_errors(2)
    with Loader(dataset, workers) as loader:
        elements = iter(loader)
        assert [next(elements) for _ in range(15)][-1] == 16
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(ValueError, match="bad 23") as caught:
            list(loader)
    assert "limit of 2" in caught.value.__notes__[0]


def test_ignore_errors_keeps_a_zip_aligned_and_leaves_later_ops_alone():
    pairs = Dataset.zip(Dataset.range(9).map(flaky), Dataset.range(9).filter(lambda _: True))
    assert all(a == b for a, b in pairs.ignore_errors())
    pytest.raises(ValueError, list, Dataset.range(9).ignore_errors().map(flaky))


def test_errors_ignored_inside_an_inner_dataset_are_counted():
    with Loader(
        Dataset.range(3).flat_map(lambda _: Dataset.range(9).map(flaky).ignore_errors()), 2
    ) as loader:
        assert (len(list(loader)), loader.stats().skipped) == (24, 3)


@pytest.mark.parametrize(
    ("step", "build"),
    [
        ("bucket batches", lambda d, **name: d.bucket_by_sequence_length(size, [], [2], **name)),
        ("batches of similar size", lambda d, **name: d.batch_by_size(size, 2, **name)),
        ("collate", lambda d, **name: d.batch_by_size(size, 2, collate=abs, **name)),
        (
            "collate",
            lambda d, **name: d.bucket_by_sequence_length(size, [], [2], collate=abs, **name),
        ),
        ("reduce_func", lambda d, **name: d.group_by_window(size, divmod, 2, **name)),
    ],
)
def test_a_name_labels_the_later_steps_of_its_method(step, build):
    unlike = Dataset.from_source([{"a": [1]}, {"b": [1]}])
    assert f"Raised in {step}," in until_error(build(unlike), 0)[2]
    assert f"Raised in audio ({step})," in until_error(build(unlike, name="audio"), 0)[2]


def size(_):
    return 1


@both_ways
@pytest.mark.parametrize("kind", ["parquet", "arrow", "npy"])
def test_an_error_names_the_file_and_row(tmp_path, kind, workers):
    for name, values in [("a", np.arange(30)), ("b", np.arange(30, 60))]:
        path, table = tmp_path / f"{name}.{kind}", pa.table({"x": values})
        if kind == "parquet":
            pq.write_table(table, path, row_group_size=4)
        elif kind == "arrow":
            feather.write_feather(table, path, compression="uncompressed")
        else:
            np.save(path, values)
    rows = getattr(Dataset, f"from_{kind}")(tmp_path / f"*.{kind}")
    numbers = rows.shuffle_blocks().repeat().map(lambda row: row if kind == "npy" else row["x"])
    bad = raising(KeyError, 37)
    for dataset in [
        numbers.map(bad),
        numbers.filter(bool).shuffle(5).map(bad).batch(2).lanes(2),
        Dataset.sample_from_datasets([numbers.map(bad), Dataset.range(99)]),
    ]:
        assert f"b.{kind}, row 8" in until_error(dataset.take(200), workers, KeyError)[2]


def test_an_error_after_a_mixture_does_not_guess_the_file(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100, 120))
    mixed = Dataset.sample_from_datasets([Dataset.from_npy(tmp_path / "a.npy"), Dataset.range(20)])
    text = until_error(mixed.map(raising(KeyError)), 0, KeyError)[2]
    assert "at source element 7, on input 7" in text


def test_an_op_that_needs_an_index_gives_advice_that_works(tmp_path):
    generated = Dataset.from_generator(lambda: range(5))
    with pytest.raises(ValueError, match=r"is read as a stream; store the data with save\(path\)"):
        generated.shuffle()
    generated.save(tmp_path / "saved", workers=0)
    assert sorted(Dataset.load(tmp_path / "saved").shuffle()) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"call shuffle\(\) before keep, or give shuffle a buffer"):
        Dataset.range(5).filter(bool, name="keep").shuffle()
