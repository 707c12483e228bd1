"""Files that change: in their middle between two runs, or in any way during one."""

import os
import shutil
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from mploader import CheckpointError, Dataset, Loader, SourceError
from mploader.checkpoint import file_hashes
from support import through_json
from support.shards import FORMATS, INDEXED, number, source, write_shard, write_shards

WAYS = {
    "in order": lambda d: d,
    "in blocks": lambda d: d.shuffle_blocks(2),
    "in lanes": lambda d: d.shuffle_blocks(2).lanes(2),
}


def state_after(dataset, steps):
    with Loader(dataset, 0) as loader:
        assert len(list(islice(loader, steps))) == steps
        return through_json(loader.state_dict())


def first_after(dataset, state):
    with Loader(dataset, 0) as loader:
        loader.load_state_dict(state)
        return number(next(iter(loader)))


def with_two_swapped(count, at):
    return [*range(at), at + 1, at, *range(at + 2, count)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_any_edit_of_a_small_file_is_refused_and_a_copy_is_not(suffix, tmp_path):
    ways = WAYS | ({} if suffix in ("txt.gz", "parquet") else {"indexed": Dataset.shuffle})
    path = write_shard(tmp_path / f"a.{suffix}", range(300), width=200)
    states = {name: state_after(way(source(suffix)(path)), 20) for name, way in ways.items()}
    copy = shutil.copy(path, tmp_path / f"b.{suffix}")
    write_shard(path, with_two_swapped(300, 150), width=200)
    for name, way in ways.items():
        expected = number(next(islice(way(source(suffix)(copy)), 20, None)))
        assert first_after(way(source(suffix)(copy)), states[name]) == expected
        with pytest.raises(CheckpointError, match=rf"a\.{suffix} has other content"):
            first_after(way(source(suffix)(path)), states[name])


@pytest.mark.parametrize("suffix", sorted(FORMATS.keys() - INDEXED - {"txt.gz"}))
def test_an_edit_near_the_position_in_a_large_file_is_refused(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "_LOCAL_BYTES", 8192)
    monkeypatch.setattr(file_hashes, "_BRIEF_BYTES", 8192)
    path = write_shard(tmp_path / f"a.{suffix}", range(1000), width=500)
    state = state_after(source(suffix)(path), 500)
    os.utime(path, (1, 1))
    assert first_after(source(suffix)(path), state) == 500
    write_shard(path, with_two_swapped(1000, 499), width=500)
    with pytest.raises(CheckpointError, match="has other content"):
        first_after(source(suffix)(path), state)


def test_a_record_that_moves_in_a_large_indexed_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "_LOCAL_BYTES", 8192)
    path, lines = tmp_path / "a.txt", [f"{n}\n" for n in range(20_000)]
    path.write_text("".join(lines))
    state = state_after(Dataset.from_text(path).shuffle(), 5)
    lines[5000], lines[15_000] = lines[15_000], lines[5000]
    path.write_text("".join(lines))
    with pytest.raises(CheckpointError, match="other lengths"):
        first_after(Dataset.from_text(path).shuffle(), state)


def test_a_state_reads_a_bounded_part_once_and_then_only_near_the_position(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("line\n" * 20_000)
    os.truncate(path, 1 << 30)
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: read.append(size) or pread(fd, size, at))
    with Loader(Dataset.from_text(path), 0) as loader:
        lines = iter(loader)
        for most in (33 << 20, 12 << 10):
            list(islice(lines, 5000))
            read.clear()
            loader.state_dict()
            assert 0 < sum(read) <= most


def rewritten(path, numbers):
    write_shard(path, numbers)


def replaced(path, numbers):
    """With the same size and time, as `rsync -a` may leave them."""
    other = write_shard(path.with_name(f"_{path.name}"), numbers)
    shutil.copystat(path, other)
    other.replace(path)


@pytest.mark.parametrize("change", [rewritten, replaced])
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_that_changes_during_a_run_is_an_error_that_is_not_skipped(suffix, change, tmp_path):
    paths, read = write_shards(tmp_path, suffix, 2), source(suffix)
    datasets = [read(paths), read(paths).shuffle_blocks(), Dataset.list_files(paths).flat_map(read)]
    datasets += [] if suffix in ("txt.gz", "parquet") else [read(paths).shuffle()]
    loaders = [Loader(dataset.map(number).ignore_errors(), 0) for dataset in datasets]
    paths[1].chmod(0o600)
    os.link(paths[1], tmp_path / "link")
    assert all(sorted(loader) == list(range(20)) for loader in loaders)
    change(paths[1], range(50, 60))
    for loader in loaders:
        got = []
        with pytest.raises(SourceError, match=r"0001\..*replaced, rewritten"):
            got.extend(loader)
        assert set(got) <= set(range(20))
        with pytest.raises(SourceError, match="0001"):
            loader.state_dict()


@pytest.mark.parametrize("way", WAYS)
def test_a_later_state_stands_for_the_file_as_it_was(way, tmp_path):
    path = write_shard(tmp_path / "a.txt", range(50))
    with Loader(WAYS[way](Dataset.from_text(path)), 0) as loader:
        next(iter(loader))
        state = loader.state_dict()
        replaced(path, with_two_swapped(50, 20))
        assert loader.state_dict() == state
    with pytest.raises(CheckpointError, match="has other content"):
        first_after(WAYS[way](Dataset.from_text(path)), state)


def test_files_may_be_renamed_only_in_their_order(tmp_path):
    first, _ = write_shards(tmp_path, "txt", 2)
    state = state_after(Dataset.from_text(tmp_path / "*"), 3)
    first = first.rename(tmp_path / "0.txt")
    assert first_after(Dataset.from_text(tmp_path / "*"), state) == 3
    first.rename(tmp_path / "z.txt")
    with pytest.raises(CheckpointError, match="changed"):
        first_after(Dataset.from_text(tmp_path / "*"), state)


def test_workers_notice_it_in_a_file_that_is_open(tmp_path):
    path = write_shard(tmp_path / "a.txt", range(20_000), width=999)
    with Loader(Dataset.from_text(path).map(number).ignore_errors(), 2, memory=1 << 20) as loader:
        got = [next(lines := iter(loader))]
        with path.open("r+b") as file:
            file.seek(19_000 * 1000)
            file.write(b"7" * 999)
        with pytest.raises(SourceError, match=r"a\.txt: it has been replaced"):
            got.extend(lines)
    assert got == list(range(len(got)))


def test_images_tokens_and_stores_notice_it(tmp_path):
    (tmp_path / "images/cat").mkdir(parents=True)
    Image.new("L", (2, 2)).save(image := tmp_path / "images/cat/a.bmp")
    np.arange(99, dtype=np.uint16).tofile(tokens := tmp_path / "a.bin")
    Dataset.range(9).save(tmp_path / "store", workers=0)
    for dataset, path in [
        (Dataset.from_image_folder(tmp_path / "images"), image),
        (Dataset.from_tokens(tokens, 9, dtype="uint16"), tokens),
        (Dataset.load(tmp_path / "store"), next((tmp_path / "store").glob("*.arrow"))),
    ]:
        with Loader(dataset.ignore_errors(), 0) as loader:
            assert list(loader)
            path.write_bytes(path.read_bytes())
            with pytest.raises(SourceError, match=f"{path.name}: it has been replaced"):
                list(loader)
