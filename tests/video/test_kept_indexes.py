"""What a process keeps between calls is bounded, and never stale."""

import gc
import os

import numpy as np
import psutil

from mploader import SourceError
from mploader.video import RandomClip, index, probe, read_frames
from support.media import make_video, pictures, whole_decode


def test_a_replaced_file_is_read_anew(tmp_path):
    path = tmp_path / "video.mp4"
    for count in (5, 9):
        path.write_bytes(data := make_video(pictures(count, seed=count)))
        np.testing.assert_array_equal(read_frames(path), whole_decode(data)[0])
    (other := tmp_path / "other").write_bytes(make_video(7))
    os.replace(other, path)
    assert probe(path).frames == 7


def test_kept_indexes_are_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_MOST_KEPT_BYTES", 5000)
    data = make_video()
    for number in range(8):
        (path := tmp_path / f"{number}.mp4").write_bytes(data)
        probe(path)
    assert 2500 < sum(nbytes for _, nbytes in index._kept.values()) <= 5000


def test_many_clips_of_many_files_leave_memory_and_descriptors_flat(tmp_path, effort):
    """With `--thorough`, 10,000 clips of 1,000 files."""
    kinds = [("h264", "mp4"), ("hevc", "matroska"), ("vp9", "webm"), ("av1", "mp4")]
    videos = [make_video(8, *kind, gop=4) for kind in kinds]
    videos.append(videos[0][:-100])
    paths = [tmp_path / str(number) for number in range(max(200, 100 * effort))]
    for number, path in enumerate(paths):
        path.write_bytes(videos[number % len(videos)])
    clip, rng, process = (
        RandomClip(2, stride=2, size=16),
        np.random.default_rng(0),
        psutil.Process(),
    )

    def after(clips):
        for number in rng.integers(len(paths), size=clips):
            try:
                clip(paths[number], rng)
            except SourceError:
                assert number % len(videos) == len(kinds)
        return process.memory_info().rss, process.num_fds()

    gc.collect()
    (memory, descriptors), (later_memory, later_descriptors) = after(400), after(1000 * effort)
    assert later_descriptors <= descriptors
    assert later_memory - memory < 4 << 20
    assert len(index._kept) <= index._MOST_KEPT
