"""States that no longer fit: because the data, a function or the state itself has changed."""

import os
import random
import shutil
from itertools import islice

import pytest
from PIL import Image

from mploader import CheckpointError, Dataset, Loader, WorkerCrashed
from mploader.checkpoint import file_hashes as file_sample
from mploader.checkpoint.envelope import seal
from mploader.checkpoint.replay.record import unwrapped
from support import edited_state, exact, fields_of, through_json
from support.battery import OPS
from support.shards import FORMATS, number, source, write_shard, write_shards


def saved(dataset, steps, workers=0):
    with Loader(dataset, workers) as loader:
        elements = iter(loader)
        assert len(list(islice(elements, steps))) == steps
        return through_json(loader.state_dict()), list(elements)


def resumed(dataset, state, workers=0, limit=None):
    with Loader(dataset, workers) as loader:
        loader.load_state_dict(state)
        return list(islice(loader, limit))


def swap(first, second):
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


WAYS = {
    "glob": lambda read, folder: read(folder / "*"),
    "list_files": lambda read, folder: Dataset.list_files(folder / "*").interleave(read, 2),
    "buffered": lambda read, folder: read(folder / "*").shuffle(5),
    "mix": lambda read, folder: Dataset.sample_from_datasets(
        [*map(read, sorted(folder.iterdir()))]
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("suffix", FORMATS)
def test_moved_data_resumes_and_swapped_shards_are_refused(suffix, way, tmp_path):
    (old := tmp_path / "old").mkdir(), (new := tmp_path / "new").mkdir()
    paths = write_shards(old, suffix, 6)
    state, rest = saved(WAYS[way](source(suffix), old).map(number), 25)
    moved = [path.rename(new / f"renamed-{path.name}") for path in paths]
    assert resumed(WAYS[way](source(suffix), new).map(number), state) == rest
    swap(moved[0], moved[5])  # One has been read, and the other has not been opened.
    with pytest.raises(CheckpointError, match="renamed-0000"):
        resumed(WAYS[way](source(suffix), new).map(number), state)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_changed_file_in_an_inner_dataset_is_refused(suffix, workers, tmp_path):
    paths = write_shards(tmp_path, suffix, 3)
    numbers = Dataset.from_source(paths).flat_map(source(suffix)).map(number)
    dataset = numbers.ignore_errors()
    state, rest = saved(dataset, 15, workers)
    assert resumed(dataset, state, workers) == rest
    write_shard(paths[1], range(500, 510))
    with pytest.raises(CheckpointError, match=r"0001\..* has other content"):
        resumed(dataset, state, workers)


def test_the_file_in_use_is_checked_where_the_sample_misses_it(tmp_path, monkeypatch):
    monkeypatch.setattr(file_sample, "_MOST_LOCAL", 2)
    paths = write_shards(tmp_path, "txt", 5)
    state, _ = saved(Dataset.from_text(paths), 25)
    swap(paths[2], paths[3])
    with pytest.raises(CheckpointError, match="0002"):
        resumed(Dataset.from_text(paths), state)


def test_changed_images_and_skipped_rows_are_refused(tmp_path):
    paths = [tmp_path / "images" / "class" / f"{shade}.bmp" for shade in range(3)]
    paths[0].parent.mkdir(parents=True)
    for shade, path in enumerate(paths):
        Image.new("L", (2, 2), shade).save(path)
    state, _ = saved(Dataset.from_image_folder(tmp_path / "images"), 1)
    swap(paths[0], paths[2])
    with pytest.raises(CheckpointError, match=r"0\.bmp"):
        resumed(Dataset.from_image_folder(tmp_path / "images"), state)
    table = write_shard(tmp_path / "a.csv", range(9))
    state, _ = saved(Dataset.from_csv(table), 2)
    with pytest.raises(CheckpointError, match=r"skip_rows=0.*skip_rows=1"):
        resumed(Dataset.from_csv(table, skip_rows=1), state)
    assert len(resumed(Dataset.from_csv(table, {"n": int}, max_record_bytes=99), state)) == 7


def test_a_file_that_is_gone_when_the_state_is_saved_raises_no_alarm(tmp_path):
    paths = write_shards(tmp_path, "txt", 3)
    with Loader(Dataset.from_text(paths), 0) as loader:
        list(islice(loader, 15))
        shutil.move(paths[0], tmp_path / "away")
        state = loader.state_dict()
    shutil.move(tmp_path / "away", paths[0])
    assert len(resumed(Dataset.from_text(paths), state)) == 15


FIVE = [
    lambda x: [0, 1, 2, 3, 4],
    lambda x: iter(range(5)),
    lambda x: Dataset.range(5),
    lambda x: Dataset.range(5).map(int),
    lambda x: Dataset.range(5).filter(lambda _: True).take(5),
    lambda x: Dataset.range(5).filter(lambda _: True).skip(0).repeat(1),
    lambda x: Dataset.range(5).filter(lambda _: True).repeat(1).skip(0),
    lambda x: Dataset.range(5).batch(2).unbatch(),
]


@pytest.mark.parametrize("expand", [Dataset.flat_map, lambda d, fn: d.interleave(fn, 1)])
@pytest.mark.parametrize("old", range(len(FIVE)))
def test_an_edited_function_resumes_or_is_refused(old, expand):
    state, rest = saved(expand(Dataset.range(2), FIVE[old]), 3)
    for new, fn in enumerate(FIVE):
        try:
            assert resumed(expand(Dataset.range(2), fn), state) == rest
        except CheckpointError as error:
            assert "function" in str(error)
            assert new != old and {old, new} not in ({0, 1}, {2, 3})


def test_a_shuffle_buffer_that_cannot_be_filled_again_is_refused():
    dataset = Dataset.range(20_000).shuffle(1500)
    state, _ = saved(dataset, 9000)
    position = unwrapped(fields_of(state)["position"])  # As format 2 has it, with no check.
    position[2] = 0  # As if nothing had gone out since the anchor.
    with pytest.raises(CheckpointError, match="input of shuffle"):
        resumed(dataset, edited_state(state, position=position))


@pytest.mark.parametrize(
    "then",
    [
        lambda d: d.shuffle(50),
        lambda d: d.scan(set(), lambda state, x: (state, x)),
        lambda d: d.map(lambda x: [1] * int(1 + (x > 0))).bucket_by_sequence_length(
            len, [2], [2, 1]
        ),
        lambda d: d.interleave(lambda x: range(10**6) if x == 0 else [x], 2),
    ],
)
def test_a_crash_in_what_a_resume_replays_is_raised(then):
    state, _ = saved(then(Dataset.range(300).filter(lambda x: True)).take(210), 200)
    crashing = Dataset.range(300).filter(lambda x: x != 20 or os._exit(3))
    with pytest.raises(WorkerCrashed):
        resumed(then(crashing).take(210), state, workers=1)


def edited(value, rng):
    junk = [None, -1, 3, 10**30, 0.5, "x", True, [], [None], {"a": 1}]
    if isinstance(value, list) and value and rng.random() < 0.8:
        index = rng.randrange(len(value))
        return [*value[:index], edited(value[index], rng), *value[index + 1 :]]
    return rng.choice([*junk, [value], value[1:] if isinstance(value, list) else value])


@pytest.mark.parametrize("name", OPS)
def test_an_edited_state_resumes_or_is_refused_even_with_a_new_checksum(name):
    rng = random.Random(name)
    dataset = OPS[name](rng)[0](Dataset.range(3, 40).filter(lambda x: x % 7))
    state, _ = saved(dataset, 2)
    keys = {key: value for key, value in state.items() if key not in ("format", "checksum")}
    fields = fields_of(state) | {"schedules": None}
    names, states = ["position", "content_hashes", "schedules"], []
    for _ in range(40):
        if isinstance(values := edited([fields[name] for name in names], rng), list):
            states.append(edited_state(state, **dict(zip(names, values))))
    states += [edited_state(state, **{name: edited(fields[name], rng)}) for name in fields]
    states += [seal(keys | {key: edited(keys[key], rng)}) for key in keys]
    for each in states:
        try:
            assert None not in resumed(dataset, each, limit=99)
        except CheckpointError:
            continue


@pytest.mark.parametrize(
    "change",
    [
        {1: 2},
        {"format": True},
        {"format": 0},
        {"position": {1: 2, "a": object()}},
        {"checksum": [1]},
    ],
)
def test_a_state_that_is_not_even_json_is_refused(change):
    state, _ = saved(Dataset.range(5), 2)
    with pytest.raises(CheckpointError, match="damaged"):
        resumed(Dataset.range(5), state | change)


@pytest.mark.parametrize("length", [1, 60])
def test_a_refusal_names_the_first_difference(length):
    def build(count):
        dataset = Dataset.range(999)
        for index in range(2 * length + 1):
            dataset = dataset.skip(count if index == length else 1)
        return dataset

    with pytest.raises(CheckpointError, match=rf"op {length + 2} .*now skip\(start=3\)") as caught:
        resumed(build(3), saved(build(2), 1)[0])
    assert len(str(caught.value)) < 160


@pytest.mark.parametrize("taken_first", [0, 2])
@pytest.mark.parametrize("chosen", [0, 4])
def test_set_epoch_after_iter_keeps_the_position(chosen, taken_first):
    dataset = Dataset.range(12).shuffle()
    with Loader(dataset, 0) as loader:
        elements = iter(loader)
        list(islice(elements, taken_first))
        loader.set_epoch(chosen)
        list(islice(elements, 5))
        state = loader.state_dict()
        assert exact(resumed(dataset, state)) == exact(list(elements))
        assert loader.state_dict()["epoch"] == loader.epoch == (chosen or 1)


def test_set_epoch_between_two_iters_keeps_a_loaded_position():
    dataset = Dataset.range(12).shuffle()
    state, rest = saved(dataset, 5)
    with Loader(dataset, 0) as loader:
        loader.load_state_dict(state)
        iter(loader)
        loader.set_epoch(0)
        assert loader.state_dict() == state
        assert list(islice(loader, 2)) == rest[:2]
        loader.set_epoch(1)  # After a break.
        assert resumed(dataset, loader.state_dict()) == list(loader)
