"""Resumes at which a function or an op has changed: exact, refused, or continued and reported."""

import json
import os
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from mploader import CheckpointError, Dataset, Loader, merge_states
from support import edited_state, fields_of, plain, through_json
from support.edits import TOKEN_OPS, lost_records, reports, tokens_of
from support.shards import number, source, write_shard, write_shards


def run(dataset, steps=None, state=None, workers=0, **options):
    with Loader(dataset, workers, start_method="fork", **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return plain(list(islice(loader, steps))), through_json(loader.state_dict())


def continued(dataset, state, steps=None, workers=0, **options):
    """Also what the warnings have counted."""
    with reports() as counts:
        result = run(dataset, steps, state, workers, on_change="continue", **options)
    return *result, counts


def flat(batches):
    return [int(x) for batch in batches for x in np.ravel(batch)]


def without(dataset, *blocked):
    return dataset.filter(lambda x: x not in blocked)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_blocked_record_is_refused_or_costs_what_was_in_the_buffer(workers):
    build = lambda *blocked: without(Dataset.range(5000), *blocked).shuffle(500).batch(10)
    seen, state = run(build(), 200, workers=workers)
    assert state == run(build(), 200, workers=2 - workers)[1]
    edited = build(seen[-1][-1])
    with pytest.raises(CheckpointError, match=r'input of shuffle .*on_change="continue"'):
        run(edited, 1, state, workers)
    first, later, counts = continued(edited, state, 7, workers)
    assert counts == [500]
    assert sorted(flat(first + run(edited, None, later)[0])) == list(range(2500, 5000))
    assert continued(build(), state, workers=workers)[::2] == (run(build())[0][200:], [])


@pytest.mark.parametrize("name", TOKEN_OPS)
def test_an_edit_never_repeats_a_record_or_loses_one_unreported(name):
    """The filters swap neighbours, which leaves every count and most first elements as they were."""

    def build(blocked, size=4):
        records = Dataset.range(40).filter(lambda x: x != blocked)
        return TOKEN_OPS[name](records.map(tokens_of), size)

    steps = len(list(build(-1))) // 2
    refusals = 0
    for old in range(15, 25, 2):
        seen, state = run(build(old), steps | 1)
        rest, _, counts = continued(build(old + 1), state)
        lost = lost_records(flat(seen + rest), set(range(40)) - {old, old + 1})
        assert len(counts) <= 1 and len(lost) <= sum(counts)
        if counts:
            refusals += 1
            with pytest.raises(CheckpointError, match='on_change="continue"'):
                run(build(old + 1), 1, state)
        else:
            assert run(build(old + 1), None, state)[0] == rest
    assert refusals or name in (
        "batch",
        "next_fit",
        "concatenate",
        "window",
        "enumerate",
        "cache",
        "scan",
    )
    rest, _, counts = continued(build(old, 5), state)
    assert len(lost_records(flat(seen + rest), set(range(40)) - {old})) <= sum(counts)


def test_an_edit_that_leaves_the_replay_alike_resumes():
    def build(fix, keep=bool):
        rows = (
            Dataset.range(300).map(lambda x: [fix(x)] * 5).shuffle(20).pack(7, mode="concatenate")
        )
        return rows.map(lambda row: int(row["tokens"][0])).filter(keep).batch(2)

    state = run(build(lambda x: x + 1), 30)[1]
    fixed = flat(run(build(lambda x: -x - 1))[0][30:])
    assert flat(run(build(lambda x: -x - 1, lambda x: x % 2), None, state)[0]) == [
        x for x in fixed if x % 2
    ]


@pytest.mark.parametrize("mode", ["concatenate", "best_fit", "next_fit"])
def test_another_tokenizer_or_row_length(mode):
    def build(width, length=8):
        documents = Dataset.range(1, 60).shuffle().map(lambda x: [x] * width)
        return documents.pack(length, mode=mode, window=7).map(lambda row: row["tokens"])

    seen, state = run(build(11), 13)
    with pytest.raises(CheckpointError, match="input of pack"):
        run(build(12), 1, state)
    with pytest.raises(CheckpointError, match=r'length=8.*length=16.*pass on_change="continue"'):
        run(build(11, 16), 1, state)
    for width, length in [(12, 8), (11, 16)]:
        rest, _, (count,) = continued(build(width, length), state)
        before, after = Counter(flat(seen)), Counter(flat(rest))
        assert not set(before) & set(after) - {0}
        assert 0 < sum(before[x] != 11 and after[x] != width for x in range(1, 60)) <= count <= 7


@pytest.mark.parametrize("item", [int, "doc {:04}".format, lambda x: {"id": x, "a": (1.0, [x])}])
def test_a_generator_that_gives_other_items_is_refused(item):
    build = lambda blocked, **options: Dataset.from_generator(
        lambda: (item(x) for x in range(50) if x != blocked), **options
    )
    state = run(build(-1), 20)[1]
    assert len(run(build(30), None, state)[0]) == 29
    with pytest.raises(CheckpointError, match="from_generator"):
        run(build(7), 1, state)
    with pytest.raises(CheckpointError, match="allow_changed=True"):
        continued(build(7), state)
    assert run(build(7, allow_changed=True), None, state)[0] == run(build(7))[0][20:]


AFTER_GENERATOR = {
    "shuffle": lambda d, n: d.shuffle(n),
    "lanes": lambda d, n: d.shuffle(n).lanes(2),
    "pack": lambda d, n: (
        d.map(lambda x: [x] * 3).pack(n, mode="concatenate").map(lambda row: row["tokens"])
    ),
    "rare": lambda d, n: Dataset.sample_from_datasets(
        [without(Dataset.range(1000, 2000)), d], [4, 1]
    ).shuffle(n),
}


@pytest.mark.filterwarnings("ignore:.*generator")
@pytest.mark.parametrize("name", AFTER_GENERATOR)
def test_continue_gets_past_changes_after_a_generator_but_not_inside_it(name):
    def build(inside=-1, after=-1, size=5):
        items = Dataset.from_generator(lambda: (x for x in range(1, 200) if x != inside))
        return AFTER_GENERATOR[name](without(items, after), size)

    seen, state = run(build(), 41)
    for size in (5, 7):
        with pytest.raises(CheckpointError, match=r"other items.*filter after it"):
            continued(build(inside=2, size=size), state, 1)
        rest = continued(build(after=flat(seen)[-1], size=size), state)[0]
        assert rest and not set(flat(seen)) & set(flat(rest))


def test_a_generator_that_is_random_by_nature_may_skip_by_count():
    def items():
        return ((n, os.urandom(8).hex()) for n in range(50))

    dataset = Dataset.from_generator(items, allow_changed=True).shuffle(7)
    seen, state = run(dataset, 20)
    assert sorted(n for n, _ in seen + run(dataset, None, state)[0]) == list(range(50))


@pytest.mark.parametrize("remainder", ["keep", "pad"])
@pytest.mark.parametrize("lanes", [None, 4])
def test_a_state_that_is_saved_before_the_first_step_keeps_the_permission(lanes, remainder):
    def build(*blocked):
        dataset = without(Dataset.range(800), *blocked).shuffle(10)
        return dataset.lanes(lanes) if lanes else dataset

    halves = [{"rank": rank, "world_size": 2, "remainder": remainder} for rank in range(2)]
    seen, state = run(build(), 200)
    edited = build(seen[-1])
    pending = merge_states(continued(edited, state, 0, **half)[1] for half in halves)
    pending = run(edited, 0, pending)[1]
    with reports() as counts:
        first, settled = run(edited, 1, pending)
    assert (first + run(edited, None, settled)[0], counts) == continued(edited, state)[::2]
    with pytest.raises(CheckpointError, match="input of shuffle"):
        run(build(*range(0, 800, 3)), 4, settled)


def test_a_filter_before_best_fit_is_exact_unless_the_window_holds_the_document():
    def build(*blocked):
        documents = without(without(Dataset.range(1, 200)).shuffle(9), *blocked)
        rows = documents.map(lambda x: [x] * 3).pack(7, mode="best_fit", window=10)
        return rows.map(lambda row: row["tokens"])

    state = run(build(), 22)[1]
    rest = flat(run(build(), None, state)[0])
    assert set(flat(run(build(190), None, state)[0])) == set(rest) - {190}
    with pytest.raises(CheckpointError, match="input of pack"):
        run(build(rest[0]), 1, state)
    assert continued(build(rest[0]), state)[2][0] > 9


def test_overlapping_windows_and_unique():
    windows = lambda *blocked: without(Dataset.range(30), *blocked).window(4, 1).map(list)
    state = run(windows(), 10)[1]
    assert run(windows(9, 14), 1, state)[0] == [[10, 11, 12, 13]]
    with pytest.raises(CheckpointError, match="input of window"):
        run(windows(11), 1, state)
    assert continued(windows(11), state, 1)[0] == [[13, 14, 15, 16]]

    unique = lambda *blocked: without(Dataset.range(30), *blocked).map(lambda x: x % 20).unique()
    state = run(unique().shuffle(3), 10)[1]
    assert continued(unique(), state)[::2] == (list(range(13, 20)), [3])
    with pytest.warns(UserWarning, match="unique starts afresh"):
        assert run(unique(2).shuffle(3), 1, state, on_change="continue")[0][0] >= 13


def test_a_full_cache_of_other_elements_is_not_counted_into():
    state = run(without(Dataset.range(20)).cache(), 10)[1]
    cached = without(Dataset.range(20), 3).cache()
    list(cached)
    assert run(cached, None, state)[0] == list(range(10, 20))


def test_the_inputs_of_zip_stay_in_step():
    def build(size):
        rows = without(Dataset.range(60))
        return Dataset.zip(rows.batch(7).unbatch(), rows).shuffle(size)

    rest, _, counts = continued(build(3), run(build(5), 11)[1])
    assert (sorted(map(tuple, rest)), counts) == ([(x, x) for x in range(16, 60)], [10])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("expand", [Dataset.flat_map, lambda d, fn: d.interleave(fn, 3)])
def test_open_shards_go_on_where_they_were(expand, workers, tmp_path):
    write_shards(tmp_path, "txt", 5, rows=30)
    rows = expand(Dataset.list_files(tmp_path / "*").shuffle(5), source("txt")).map(number)
    seen, state = run(without(rows).shuffle(9), 40, workers=workers)
    for edited in [without(rows, seen[-1]).shuffle(9), rows.shuffle(4)]:
        rest, _, counts = continued(edited, state, workers=workers)
        assert (counts, len(set(seen + rest)), len(rest)) == ([9], 141, 101)


def mixture(change=lambda dataset: dataset, **options):
    first, second = (Dataset.range(start, start + 200).shuffle() for start in (0, 1000))
    return Dataset.sample_from_datasets([change(first), second], [1, 1], **options)


INDEXED = {
    "top": lambda change: change(Dataset.range(400).shuffle()),
    "repeat": lambda change: change(Dataset.range(30).shuffle()).repeat(9),
    "concatenate": lambda change: Dataset.range(9).concatenate(change(Dataset.range(9, 99))),
    "take": lambda change: change(Dataset.range(400)).skip(3).shard(2, 1).take(90),
    "zip": lambda change: Dataset.zip(change(Dataset.range(99)), Dataset.range(99)).enumerate(),
    "mixture": mixture,
    "endless mixture": lambda change: Dataset.sample_from_datasets(
        [change(Dataset.range(start, start + 9).shuffle()).repeat() for start in (0, 10)], [1, 2]
    ),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_filter_may_make_an_indexed_dataset_a_stream_and_back(name):
    plain_batches, filtered = (INDEXED[name](change).batch(4) for change in (lambda d: d, without))
    whole = run(plain_batches, 20)[0]
    for old, new in [(plain_batches, filtered), (filtered, plain_batches)]:
        assert continued(new, run(old, 11)[1], 9)[::2] == (whole[11:], [0])


def test_an_indexed_dataset_goes_on_at_the_next_whole_batch_or_in_lanes():
    rows = Dataset.range(100).shuffle()
    order, state = run(rows)[0], run(rows.batch(7).lanes(3), 3)[1]
    rest, _, counts = continued(rows.batch(10).lanes(3), state)
    assert (flat(rest), counts) == (order[30:], [9])
    assert sorted(continued(without(rows).lanes(3), state)[0]) == sorted(order[21:])


def test_a_new_buffer_moves_no_other_shuffle_even_after_further_saves():
    seen, state = run(mixture(without), 100)
    buffered = mixture(lambda dataset: without(dataset).shuffle(7))
    first, later, counts = continued(buffered, state, 50, workers=2)
    second, last = run(buffered, 50, later)
    rest, _, more = continued(mixture(without), last)
    everything = seen + first + second + rest
    assert (counts, more, len(set(everything)), len(everything)) == ([0], [7], 393, 393)


def test_passes_of_files_and_an_appended_dataset_go_on_in_lanes_under_other_rows(tmp_path):
    paths = write_shards(tmp_path, "parquet", 4, rows=20)

    def build(length, schedule):
        first, late = (
            source("parquet")(half).shuffle_blocks().repeat() for half in (paths[:2], paths[2:])
        )
        rows = [
            each.map(lambda row: [number(row)] * 3).pack(
                length, mode="concatenate", padding_values=-1
            )
            for each in (first, late)
        ]
        return Dataset.sample_from_datasets(rows, schedule).map(lambda row: row["tokens"]).lanes(2)

    schedule = {0: [1, 0], 24: [1, 1]}
    seen, state = run(build(4, schedule), 60, workers=2)
    rest, _, (count,) = continued(build(7, schedule | {70: [0, 1]}), state, 30, workers=2)
    tokens = Counter(flat(seen + rest))
    assert count <= 4 and max(tokens[x] for x in range(40)) == 6
    # The first dataset is in its second pass, and the other has just begun that.
    assert sum(tokens[x] < 3 for x in range(80)) <= count
    with pytest.raises(CheckpointError, match="made 60 draws"):
        continued(build(7, schedule | {50: [0, 1]}), state)


def test_a_state_that_is_loaded_twice_as_trainers_do_gives_one_warning():
    state = run(mixture(without), 100)[1]
    buffered = mixture(lambda dataset: without(dataset).shuffle(7))
    with reports() as counts, Loader(buffered, 0, on_change="continue") as loader:
        loader.load_state_dict(state)
        loader.load_state_dict(state)
    assert counts == [0]


def test_a_rare_input_is_checked_at_the_first_step():
    def build(*blocked):
        rare = without(Dataset.range(1000, 2000), *blocked).shuffle(5)
        return Dataset.sample_from_datasets([without(Dataset.range(1000)), rare], [50, 1])

    with pytest.raises(CheckpointError, match="input of shuffle"):
        run(build(1001), 1, run(build(), 300)[1])


def test_other_sources_data_or_seed_are_still_refused(tmp_path):
    paths = write_shards(tmp_path, "txt", 3)
    lines = lambda: Dataset.from_text(paths)
    state = run(lines().shuffle_blocks().shuffle(4), 5)[1]
    for dataset, options, said in [
        (lines().shuffle_blocks(2), {}, "cannot go on from it.*another shuffle_blocks"),
        (lines(), {}, "it had shuffle_blocks where"),
        (lines().shuffle_blocks().repeat(), {}, "sources must stay"),
        (lines().shuffle_blocks().lanes(2), {}, "has no lanes"),
        (Dataset.from_text(paths[:2]).shuffle_blocks(), {}, "files have changed"),
        (lines().shuffle_blocks(), {"seed": 1}, "different seed"),
    ]:
        with pytest.raises(CheckpointError, match=said):
            continued(dataset, state, **options)
    write_shard(paths[0], range(500, 510))
    with pytest.raises(CheckpointError, match="other content"):
        continued(lines().shuffle_blocks(), state)
    with pytest.raises(ValueError, match="on_change"):
        Loader(lines(), on_change="ignore")


def test_a_position_of_an_earlier_format_goes_unchecked_and_cannot_change_its_ops():
    build = lambda size, *blocked: without(Dataset.range(99), *blocked).shuffle(size)
    state = run(build(5), 20)[1]
    unwrapped = edited_state(state, position=fields_of(state)["position"][1])
    for old in [unwrapped, edited_state(unwrapped, sources=None)]:
        later = run(build(5, 3), 1, old)[1]
        with pytest.raises(CheckpointError, match="input of shuffle"):
            run(build(5), 1, later)
        with pytest.raises(CheckpointError, match=r"does not say how far.*take a step"):
            continued(build(6), old)


def test_all_lanes_are_settled_by_the_first_step():
    build = lambda *blocked: without(Dataset.range(800), *blocked).shuffle(10).lanes(8)
    halves = [{"rank": rank, "world_size": 2, "remainder": "keep"} for rank in range(2)]
    seen, state = run(build(), 200)
    ranks = [continued(build(5, 7), state, 1, 2 * n, **half) for n, half in enumerate(halves)]
    assert [counts for _, _, counts in ranks] == [[], [20]]
    rest = run(build(5, 7), None, merge_states(later for _, later, _ in ranks))[0]
    everything = seen + flat(first for first, _, _ in ranks) + rest
    assert len(set(everything)) == len(everything) == 780


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_out_of_a_torch_distributed_checkpoint(tmp_path):
    from torch.distributed import checkpoint

    build = lambda size: without(Dataset.range(300)).shuffle(size).lanes(3)
    with Loader(build(9), 0) as loader:
        seen = list(islice(loader, 50))
        checkpoint.save({"data": loader}, checkpoint_id=tmp_path)
    with reports() as counts, Loader(build(4), 0, on_change="continue") as loader:
        checkpoint.load({"data": loader}, checkpoint_id=tmp_path)
        everything = seen + list(loader)
    assert (counts, len(set(everything)), len(everything)) == ([27], 273, 273)


@pytest.mark.parametrize(
    ("op", "most_each"), [("shuffle", 25), ("concatenate", 40), ("flat_map", 2500), ("scan", 6500)]
)
def test_states_grow_only_in_proportion_with_nested_buffers(op, most_each):
    """Ops that can go on exactly under other buffers cost more, but only the two nearest the source."""
    dataset = Dataset.range(300).map(tokens_of)
    for _ in range(12):
        dataset = TOKEN_OPS[op](dataset, 3).shuffle(2)
    assert len(json.dumps(fields_of(run(dataset, 3)[1])["position"])) < 12 * most_each
