"""`lanes` on one rank: its order, its refusals, and how it runs."""

import os
import time
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from mploader import Dataset, Loader, WorkerCrashed, WorkerTimeout
from support import eventually, exact, model, plain, python, read, script, through_json
from support.battery import OPS, FixedDraws
from support.shards import write_shards

COUNT = 3
REFUSED = {"take", "skip", "shard", "take_while", "repeat_forever", "zip", "unique"}
# Their models know nothing of the lanes' shares of a second input, or of each lane's own shuffle.
UNMODELLED = {"shuffle", "concatenate", "choose_from_datasets"}
NUMBERS = Dataset.range(3, 40).filter(lambda x: x % 7)


@pytest.mark.filterwarnings("ignore:from_generator")
@pytest.mark.parametrize("name", OPS)
def test_every_op_runs_in_lanes_and_resumes_or_is_refused(name, erratic_sizes):
    apply, expect = OPS[name](FixedDraws())
    if name in REFUSED:
        with pytest.raises(ValueError, match=r"each lane by itself|wrong elements"):
            apply(NUMBERS).lanes(COUNT)
        return
    dataset = apply(NUMBERS).lanes(COUNT)
    whole = plain(list(dataset))
    if expect and name not in UNMODELLED:
        shares = [[x for x in range(3 + lane, 40, COUNT) if x % 7] for lane in range(COUNT)]
        assert whole == model.take_turns([expect(share) for share in shares])
    assert exact(list(apply(NUMBERS).lanes(1))) == exact(list(apply(NUMBERS)))
    with Loader(dataset, 1, start_method="fork") as saver, Loader(dataset, 0) as resumer:
        states = [through_json(saver.state_dict()) for _ in saver]
        for step, state in enumerate(states, 1):
            resumer.load_state_dict(state)
            assert plain(list(resumer)) == whole[step:], step


def test_an_indexed_pipeline_and_a_mixture_of_indexed_ones_are_unchanged():
    parts = [Dataset.range(5000).shuffle(), Dataset.range(-300, 0)]
    indexed = Dataset.sample_from_datasets([part.repeat() for part in parts]).take(99).batch(2)
    assert exact(list(indexed.lanes(4))) == exact(list(indexed))
    assert len(indexed.lanes(4)) == 50
    for stop in (False, True):
        mixture = Dataset.sample_from_datasets(parts, [3, 1], stop_on_empty_dataset=stop)
        assert list(mixture.lanes(7)) == list(mixture)


def test_choices_are_replicated_and_draws_and_buffers_are_each_lanes_own():
    streams = [Dataset.range(start, start + 60).filter(lambda _: True) for start in (0, 100)]
    choices = Dataset.from_tensor_slices([0, 0, 1]).filter(lambda _: True)
    assert list(Dataset.choose_from_datasets(streams, choices).lanes(2)) == [0, 1, 2, 3, 100, 101]
    mixed = list(Dataset.sample_from_datasets(streams).lanes(2))
    assert sorted(mixed) == [*range(60), *range(100, 160)]
    assert [x < 100 for x in mixed[::2]] != [x < 100 for x in mixed[1::2]]
    shuffled = list(streams[0].shuffle(9).lanes(2))
    assert [x // 2 for x in shuffled[::2]] != [x // 2 for x in shuffled[1::2]]


def test_shares_move_on_in_each_pass_and_a_cut_block_is_entered_or_shared_by_rows(tmp_path):
    paths = write_shards(tmp_path, "txt", 3, rows=4)
    numbers = lambda files: Dataset.from_text(files).map(int)
    # The line has files 0, 2 and 1, and each lane reads its half in the order of the files.
    first, second = [0, 1, 2, 3, 8, 9], [4, 5, 6, 7, 10, 11]
    twice = model.take_turns([first + second, second + first])
    assert list(numbers(paths).repeat(2).lanes(2)) == twice
    cached = model.take_turns([first * 2, second * 2])
    assert list(numbers(paths).cache().repeat(2).lanes(2)) == cached
    compressed = write_shards(tmp_path, "txt.gz", 2, rows=3)
    assert list(numbers(compressed).lanes(3)) == model.take_turns([[0, 1], [2, 3], [4, 5]])
    assert list(numbers(write_shards(tmp_path, "txt.gz", 1, rows=9)).lanes(4)) == list(range(9))


def test_a_lane_whose_pass_is_empty_goes_on_to_the_next(tmp_path):
    numbers = Dataset.from_text(write_shards(tmp_path, "txt", 3, rows=1)).map(int)
    ones = numbers.filter(lambda x: x == 1).repeat().enumerate().lanes(3)
    assert plain(list(ones.take(6))) == [(0, 1)] * 3 + [(1, 1)] * 3
    assert list(numbers.filter(lambda _: False).repeat().lanes(3)) == []


def test_a_generator_is_run_by_every_lane_with_a_warning():
    with pytest.warns(UserWarning, match="each of the 3 lanes runs all of it"):
        dataset = Dataset.from_generator(lambda: range(7)).batch(2).lanes(3)
    assert plain(read(dataset, 2)) == [[0, 3], [1, 4], [2, 5], [6]]


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: NUMBERS.lanes(0), "at least 1"),
        (lambda: NUMBERS.lanes(1 << 20), "at most 65536"),
        (lambda: NUMBERS.lanes(2).lanes(2), "do not nest"),
        (lambda: NUMBERS.lanes(2).concatenate(NUMBERS), "do not combine"),
        (lambda: Dataset.sample_from_datasets([NUMBERS.lanes(2)]), "do not combine"),
        (lambda: NUMBERS.lanes(2).map(int).batch(2), "batch cannot come after"),
        (lambda: NUMBERS.lanes(2).shuffle(), "shuffle cannot come after"),
        (lambda: NUMBERS.lanes(2).pack(3), "pack rows cannot come after"),
        (lambda: Dataset.range(9).lanes(2).repeat(), "repeat cannot come after"),
        (lambda: Dataset.range(3).filter(bool).interleave(range).lanes(4), "only 3 input"),
        (lambda: Dataset.zip(NUMBERS, Dataset.range(50)).lanes(2), "wrong elements"),
        (lambda: list(NUMBERS.flat_map(lambda _: NUMBERS.lanes(2))), "inner dataset"),
    ],
)
def test_refusals(build, said):
    with pytest.raises(ValueError, match=said):
        build()


def test_a_zip_of_one_source_and_a_constant_is_allowed():
    pairs = Dataset.zip(NUMBERS, NUMBERS.map(np.negative), Dataset.from_tensors(0).repeat())
    assert sorted(pairs.lanes(4)) == sorted(pairs)


def test_each_lane_stays_in_one_worker_and_moves_only_to_a_new_one():
    where = lambda batch: (int(batch[0]) % 12, os.getpid())
    dataset = (
        Dataset.range(10**9).filter(lambda _: True).sleep(200).batch(2, collate=where).lanes(12)
    )
    with Loader(dataset, 2, memory="16kB") as loader:
        elements = iter(loader)
        assert sorted(Counter(pid for _, pid in set(islice(elements, 120))).values()) == [6, 6]
        assert "workers      group" in dataset.explain()
        assert {worker.unit for worker in loader.stats().workers} == {"batch"}
        loader.resize(3)
        eventually(
            lambda: sorted(Counter(dict(islice(elements, 24)).values()).values()) == [4, 4, 4]
        )


def test_fewer_lanes_than_workers_use_them_all():
    dataset = Dataset.range(600).filter(lambda _: True).sleep(2000).map(lambda x: (x, os.getpid()))
    with Loader(dataset.lanes(2), 2) as loader:
        elements = iter(loader)
        got = list(islice(elements, 20))
        loader.resize(4)
        assert len(loader.worker_pids) == 4
        got += elements
    assert [x for x, _ in got] == list(range(600))
    assert len({pid for _, pid in got}) == 4


def test_lanes_whose_turn_is_far_off_do_no_work(calls):
    dataset = Dataset.range(10**9).filter(lambda _: True).map(calls).batch(4).lanes(1000)
    assert len(read(dataset, 2, limit=20)) == 20
    assert len({x % 1000 for x in calls.values}) < 50 and len(calls.values) < 50 * 16


@pytest.mark.parametrize(
    ("fault", "error"),
    [(lambda: os._exit(3), WorkerCrashed), (lambda: time.sleep(99), WorkerTimeout)],
)
def test_crashes_and_timeouts_come_in_their_place(fault, error):
    dataset = Dataset.range(99).filter(lambda x: x != 27 or fault()).batch(2).lanes(6)
    with Loader(dataset, 2, timeout=1.5) as loader:
        elements = iter(loader)
        assert len(list(islice(elements, 15))) == 15
        with pytest.raises(error, match="source element 27"):
            next(elements)


def test_errors_are_raised_in_turn_and_limited_for_each_lane():
    failing = Dataset.range(8).filter(lambda _: True).map(lambda x: 8 // int(x // 2))
    with Loader(failing.lanes(2), 1) as loader:
        elements = iter(loader)
        for _ in range(2):
            pytest.raises(ZeroDivisionError, next, elements)
        assert list(elements) == [8, 8, 4, 4, 2, 2]
    assert len(read(failing.ignore_errors(limit=1).lanes(2), 1)) == 6


def test_a_thousand_lanes_run_with_few_descriptors(tmp_path):
    write_shards(tmp_path, "txt", 300, rows=12, width=9000)
    source = """
        import resource
        from mploader import Dataset, Loader
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        numbers = Dataset.from_text("*.txt").shuffle_blocks().map(lambda line: int(line[-9:]))
        assert sorted(iter(Loader(numbers.lanes(1024), 2))) == list(range(3600))
    """
    python(script(tmp_path, source), cwd=tmp_path)
