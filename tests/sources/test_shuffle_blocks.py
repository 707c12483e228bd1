"""`shuffle_blocks`, and the blocks of files in lanes."""

import os
import sys
from itertools import pairwise

import pytest
from PIL import Image

from mploader import Dataset, Loader, SourceError
from mploader.io.files import LocalFile
from mploader.ops.shuffle import blocks as shuffle_blocks
from mploader.sources.records import stream
from support import through_json
from support.shards import FORMATS, number, source, write_shards


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for module in (stream, shuffle_blocks):
        monkeypatch.setattr(module, "BLOCK_BYTES", 20_000)


def shards(folder, suffix):
    write_shards(folder, suffix, 5, rows=30, width=1000)
    return source(suffix)(folder / "*")


@pytest.mark.parametrize("lanes", [None, 3, 64])
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_row_comes_once_in_one_order_that_resumes(suffix, lanes, tmp_path):
    dataset = shards(tmp_path, suffix).shuffle_blocks(2).map(number).repeat(2)
    dataset = dataset.lanes(lanes) if lanes else dataset
    with (
        Loader(dataset, 2, memory="50kB", start_method="fork") as pooled,
        Loader(dataset, 0) as inline,
    ):
        whole, states = [], {}
        for step, element in enumerate(pooled, 1):
            whole.append(element)
            states |= {} if step % 59 else {step: through_json(pooled.state_dict())}
        assert sorted(whole) == sorted([*range(150)] * 2) and whole[:150] != whole[150:]
        assert sum(b == a + 1 for a, b in pairwise(whole)) < 75
        assert list(iter(inline)) == whole != list(iter(inline))
        for step, state in states.items():
            inline.load_state_dict(state)
            assert list(iter(inline)) == whole[step:], step


@pytest.mark.parametrize("suffix", FORMATS)
def test_lanes_that_share_a_block_resume_at_every_step(suffix, tmp_path):
    dataset = source(suffix)(write_shards(tmp_path, suffix, 2, rows=11)).map(number).lanes(5)
    whole = list(dataset)
    assert sorted(whole) == list(range(22))
    with Loader(dataset, 0) as saver, Loader(dataset, 0) as resumer:
        for step, _ in enumerate(saver, 1):
            resumer.load_state_dict(through_json(saver.state_dict()))
            assert list(resumer) == whole[step:]


def test_a_window_mixes_just_its_own_blocks(tmp_path):
    write_shards(tmp_path, "txt.gz", 6, rows=200)
    files = [int(line) // 200 for line in Dataset.from_text(tmp_path / "*").shuffle_blocks(3)]
    assert len(set(files[:30])) == len(set(files[:600])) == len(set(files[600:])) == 3


@pytest.mark.parametrize("suffix", ["txt.gz", "tar", "tfrecord"])
def test_each_byte_is_read_once_and_none_in_advance(suffix, tmp_path, monkeypatch):
    paths = write_shards(tmp_path, suffix, 4, rows=500, width=4000)
    counts, readinto = [], LocalFile.readinto
    monkeypatch.setattr(
        LocalFile, "readinto", lambda *args: counts.append(readinto(*args)) or counts[-1]
    )
    rows, size = iter(source(suffix)(paths).shuffle_blocks(2)), sum(map(os.path.getsize, paths))
    next(rows)
    assert sum(counts) < size / 3
    # From Python 3.12 on, gzip reads 128 kB at once, also for the two looks at a file's start.
    looks = 2 * len(paths) << 17 if suffix.endswith(".gz") and sys.version_info >= (3, 12) else 0
    assert len(list(rows)) == 1999 and sum(counts) < size * 1.05 + looks


def test_damage_costs_what_it_does_without_it(tmp_path):
    paths = write_shards(tmp_path, "txt.gz", 4, rows=300, width=1000)
    os.truncate(paths[1], 200_000)
    lines = Dataset.from_text(paths)
    with pytest.raises(SourceError, match=r"0001.*cut off"):
        list(lines.shuffle_blocks())
    expected = sorted(lines.ignore_errors())
    assert sorted(lines.shuffle_blocks().ignore_errors()) == expected
    assert sorted(lines.shuffle_blocks().ignore_errors().lanes(9)) == expected


def test_it_follows_a_file_source_and_shuffle_points_to_it(tmp_path):
    lines = shards(tmp_path, "txt.gz")
    with pytest.raises(ValueError, match="call shuffle_blocks"):
        lines.shuffle()
    with pytest.raises(ValueError, match=r"straight after a file source, not after map\(int\)"):
        lines.map(int).shuffle_blocks()
    assert list(lines.shuffle_blocks(seed=1)) != list(lines.shuffle_blocks(seed=2))
    for shade in range(20):
        (tmp_path / "images" / f"{shade:02}").mkdir(parents=True)
        Image.new("L", (1, 1)).save(tmp_path / "images" / f"{shade:02}" / "a.png")
    labels = [
        row["label"] for row in Dataset.from_image_folder(tmp_path / "images").shuffle_blocks()
    ]
    assert labels != sorted(labels) == list(range(20))
