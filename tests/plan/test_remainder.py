"""With no choice of `remainder`, ranks lose nothing for good, and never get an empty epoch."""

import random

import pytest

from mploader import Dataset, Error, Loader
from support import model, plain, read
from support.battery import random_pipeline
from support.ranks import on_rank

ASKS = 'remainder="pad".*remainder="keep".*remainder="drop"'


def stream(dataset):
    return dataset.filter(lambda _: True)


SAME_END = {
    "indexed": lambda d: d,
    "stream": stream,
    "batches of a stream": lambda d: stream(d).map(int).batch(1),
    "shuffled once": lambda d: d.shuffle(reshuffle_each_iteration=False),
    "cached": lambda d: d.shuffle().cache(),
    "fixed tail": lambda d: d.take(5).shuffle().concatenate(d.skip(5)),
    "zipped with a fixed one": lambda d: Dataset.zip(stream(d.shuffle()), d),
    "zipped with a longer one": lambda d: Dataset.zip(stream(d.repeat(9)), d),
    "augmented": lambda d: d.random_map(lambda x, rng: x),
    "lanes that all ranks run": lambda d: stream(d).lanes(3),
    "take after lanes": lambda d: stream(d.repeat()).lanes(4).take(len(d)),
}
NEW_END = {
    "shuffled": lambda d: d.shuffle().map(int).batch(1),
    "buffer": lambda d: stream(d).shuffle(8),
    "enumerated": lambda d: stream(d.shuffle()).enumerate(),
    "after a cache": lambda d: d.cache().shuffle(8),
    "weighted": lambda d: d.weighted_sample([1] * len(d)),
    "lanes that all ranks run": lambda d: stream(d.shuffle()).lanes(3),
    "take after lanes": lambda d: stream(d.shuffle().repeat()).lanes(4).take(len(d)),
}


@pytest.mark.parametrize("name", SAME_END)
def test_in_a_fixed_order_every_rank_asks_for_a_choice_if_there_is_something_to_drop(name):
    even, uneven = (SAME_END[name](Dataset.range(count)) for count in (12, 14))
    for rank in range(4):
        assert on_rank(even, rank, 4, None)[0] == model.rank_share(
            plain(list(even)), rank, 4, "drop"
        )
        with pytest.raises(Error, match=f"only 2 element.* 4 ranks.*same in each epoch.*{ASKS}"):
            on_rank(uneven, rank, 4, None, workers=int(rank == 3))


@pytest.mark.parametrize("name", NEW_END)
def test_in_a_new_order_the_last_round_is_dropped_unless_it_is_the_only_one(name):
    dataset, small = (NEW_END[name](Dataset.range(count)) for count in (14, 3))
    for rank in range(4):
        expected = model.rank_share(plain(list(dataset)), rank, 4, "drop")
        assert on_rank(dataset, rank, 4, None)[0] == expected
        with pytest.raises(Error, match=f"only 3 element.* 4 ranks.*empty.*{ASKS}"):
            on_rank(small, rank, 4, None)
        assert on_rank(small, rank, 4, "drop")[0] == []


def test_a_known_length_is_refused_before_the_first_step():
    with pytest.raises(Error, match=ASKS):
        iter(Loader(Dataset.range(1000).batch(96), 0, world_size=8))


def test_the_unused_end_of_a_zips_longer_input_is_not_a_remainder():
    for longer in [Dataset.range(9), stream(Dataset.range(9))]:
        pairs = Dataset.zip(longer, stream(Dataset.range(8)))
        assert plain(read(pairs, 0, rank=1, world_size=4)) == plain(list(pairs))[1::4]


@pytest.mark.parametrize("then", [lambda d: d, stream])
def test_a_resume_on_other_ranks_goes_by_what_is_left(then):
    _, state = on_rank(then(Dataset.range(12)), 0, 2, None, limit=1)
    assert [x for x, _ in on_rank(then(Dataset.range(12)), 1, 5, None, state=state)[0]] == [3, 8]
    with pytest.raises(Error, match=ASKS):
        on_rank(then(Dataset.range(12)), 1, 4, None, state=state)
    _, state = on_rank(then(Dataset.range(12).shuffle()), 0, 2, None, limit=5)
    assert on_rank(then(Dataset.range(12).shuffle()), 1, 4, None, state=state)[0] == []


def test_a_state_saved_at_the_error_goes_on_with_the_choice():
    dataset = stream(Dataset.range(9))
    with Loader(dataset, 0, world_size=2) as loader:
        pytest.raises(Error, list, loader)
        state = loader.state_dict()
    assert on_rank(dataset, 0, 2, "keep", state=state)[0] == [(8, False)]


@pytest.mark.parametrize("seed", range(40))
def test_any_pipeline_gives_whole_rounds_or_asks(seed, erratic_sizes):
    rng = random.Random(seed)
    dataset, _, names = random_pipeline(rng)
    whole, size = plain(list(dataset)), rng.choice([2, 3, 7])
    rank = rng.randrange(size)
    try:
        steps, _ = on_rank(dataset, rank, size, None)
    except Error as error:
        assert len(whole) % size and "remainder=" in str(error), names
    else:
        assert steps == model.rank_share(whole, rank, size, "drop"), names
        with Loader(dataset, 0) as loader:
            epochs = {repr(plain(list(loader))) for _ in range(1 + 4 * bool(len(whole) % size))}
        assert (
            len(whole) % size == 0 or (steps and len(epochs) > 1) or len(set(map(repr, whole))) < 4
        ), names


@pytest.mark.filterwarnings("ignore:every rank runs")
@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize("build", [lambda d: d, stream, lambda d: stream(d).shuffle(4)])
def test_padded_ranks_save_one_state_at_each_step(build, count):
    """torch.distributed.checkpoint takes each key of a state from any rank."""
    dataset = build(Dataset.range(count))
    loaders = [Loader(dataset, 0, rank=rank, world_size=3, remainder="pad") for rank in range(3)]
    for _ in zip(*loaders, strict=True):
        states = [loader.state_dict() for loader in loaders]
        assert states[0] == states[1] == states[2]
    assert on_rank(dataset, 3, 4, "pad", state=states[2])[0] == []
