"""Decoding chosen frames, from the keyframes before them.

Each run has a new decoder, so no frame depends on an earlier call. Each packet that it is given must
come back as a sound frame, in the order of the timestamps, so nothing is concealed or mistaken.
"""

import bisect
import heapq
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from mploader.data.columns.types import Array
from mploader.io.damage import Damage
from mploader.media.containers import MOST_PIXELS, av
from mploader.media.sources import expect
from mploader.video.holes import check_for_holes
from mploader.video.index import Video
from mploader.video.nal_units import NalUnits
from mploader.video.track import Track

_MOST_FETCHED_BYTES, _MOST_GAP_BYTES = 16 << 20, 1 << 20
_MOST_REORDERED = 16


class _LostKeyframe(Damage):
    pass


def decode(video: Video, file: BinaryIO, indices: Array) -> Iterator[Any]:
    """A PyAV frame for each of `indices`, which ascend. Damage to one may show after it was yielded."""
    runs = list(_runs(video, video.packets[indices]))
    for (key, wanted), span in zip(runs, _spans(video, runs), strict=True):
        expect(file, *span)
        first = int(video.keys[key])
        since = int(video.track.timestamps[[first, wanted[0]]].min())
        try:
            yield from _run(video, file, first, since, wanted)
        except _LostKeyframe:
            # With gradual refresh, a picture is whole only some frames after the keyframe.
            if not key or since < video.track.timestamps[first]:
                raise
            yield from _run(video, file, int(video.keys[key - 1]), since, wanted)


def _runs(video: Video, packets: Array) -> Iterator[tuple[int, list[int]]]:
    """A keyframe's number, and the packets to take from there. A run ends where it pays to jump."""
    stamps, starts = video.track.timestamps[packets], video.keys.tolist()
    keys = np.searchsorted(video.keys, packets, "right") - 1
    # In an open group, the frames shown before the keyframe refer to the group before.
    keys = (keys - (stamps < video.track.timestamps[video.keys[keys]])).clip(0)
    run: list[int] = []
    run_key, furthest, latest = 0, 0, (0, 0)
    for packet, stamp, key in zip(packets.tolist(), stamps.tolist(), keys.tolist(), strict=True):
        if run and (
            starts[key] > furthest + 1
            or (stamp, packet) <= latest  # An edit list goes back.
            or _setup(video.track, packet) != _setup(video.track, run[0])
        ):
            yield run_key, run
            run = []
        if not run:
            run_key, furthest = key, packet
        run.append(packet)
        furthest, latest = max(furthest, packet), (stamp, packet)
    if run:
        yield run_key, run


def _spans(video: Video, runs: list[tuple[int, list[int]]]) -> list[tuple[int, int]]:
    """The bytes to fetch as each run begins: its own, and those of runs that follow it closely."""
    offsets, sizes, spans = video.track.offsets, video.track.sizes, [(0, 0)]
    for key, wanted in reversed(runs):
        start, end = int(offsets[video.keys[key]]), int(offsets[max(wanted)] + sizes[max(wanted)])
        is_close = 0 <= spans[-1][0] - end <= end - start
        spans.append((start, min(spans[-1][1] if is_close else end, start + _MOST_FETCHED_BYTES)))
    return spans[:0:-1]


def _setup(track: Track, packet: int) -> bytes:
    found = bisect.bisect(track.setups, packet, key=lambda setup: setup[0])
    return track.setups[found - 1][1] if found else b""


def _decoder(video: Video, extradata: bytes) -> Any:
    decoder = av.CodecContext.create(video.codec.name, "r")
    for name, value in video.codec.settings.items():
        setattr(decoder, name, value)
    decoder.extradata, decoder.thread_count = extradata or None, 1
    # H.264's decoder flags what it conceals, and would also explode on sound open groups. If it is
    # not strict, it guesses how far frames are reordered, and drops those that prove it wrong.
    is_h264 = video.codec.name == "h264"
    checks = {"strict": "strict"} if is_h264 else {"err_detect": "explode+crccheck"}
    decoder.options = {"max_pixels": str(MOST_PIXELS), **checks}
    return decoder


def _run(video: Video, file: BinaryIO, first: int, since: int, wanted: list[int]) -> Iterator[Any]:
    """Frames with timestamps before `since` may lack what they refer to, and are not looked at."""
    track, chosen, end = video.track, set(wanted), max(wanted) + 1
    extradata = _setup(track, first) or video.codec.extradata
    decoder, units = _decoder(video, extradata), NalUnits.of(video.codec.name, extradata)
    # Careless muxing stamps frames in the order of decoding, which only decoding further shows.
    is_in_doubt = decoder.reorder_depth and (np.diff(track.timestamps[:1000]) >= 0).all()
    if is_in_doubt and not track.setups:
        end = min(end + _MOST_REORDERED, len(track.sizes))
    stamps = track.timestamps[first:end].tolist()
    awaited: list[tuple[int, int]] = []
    has_begun = False
    for number, data in chain(_packets(track, file, first, end), [(end, None)]):
        if data is not None:
            if units and not is_in_doubt and number not in chosen and units.is_disposable(data):
                continue
            if stamps[number - first] >= since and number not in track.frameless:
                heapq.heappush(awaited, (stamps[number - first], number))
        try:
            check_for_holes(video.codec.name, units, data or b"")
            frames = decoder.decode(data and _packet(data, number))
        except (Damage, av.FFmpegError) as error:
            if isinstance(error, MemoryError):
                raise
            reason = getattr(error, "strerror", error)
            raise Damage(f"{_name(video, min(number, end - 1))} is damaged: {reason}") from error
        for frame in frames:
            is_known = frame.pts is not None and first <= frame.pts < end
            if is_known and stamps[frame.pts - first] < since:
                continue
            expected = heapq.heappop(awaited)[1] if awaited else wanted[-1]
            if frame.pts != expected:
                raise _lost(video, expected, has_begun)
            if frame.is_corrupt:
                raise Damage(f"{_name(video, expected)} is damaged")
            has_begun = True
            if expected in chosen:
                chosen.remove(expected)
                yield frame
    if awaited or chosen:
        raise _lost(video, awaited[0][1] if awaited else min(chosen), has_begun)


def _packet(data: bytes, number: int) -> Any:
    packet = av.Packet(len(data))  # This has the padding that decoders read into.
    packet.update(data)
    packet.pts = number  # Its frame comes back with this, and timestamps need not be unique.
    return packet


def _packets(track: Track, file: BinaryIO, first: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Neighbours are fetched together, with the sound between them."""
    starts = track.offsets[first:end].tolist()
    ends = (track.offsets[first:end] + track.sizes[first:end]).tolist()
    fetched = 0
    for at, (start, stop) in enumerate(zip(starts, ends, strict=True)):
        if at == fetched:
            fetched += 1
            while (
                fetched < len(starts)
                and 0 <= starts[fetched] - ends[fetched - 1] <= _MOST_GAP_BYTES
                and ends[fetched] - start <= _MOST_FETCHED_BYTES
            ):
                fetched += 1
            expect(file, start, ends[fetched - 1])
        file.seek(start)
        yield first + at, track.prefix + file.read(stop - start)


def _lost(video: Video, packet: int, has_begun: bool) -> Damage:
    return (Damage if has_begun else _LostKeyframe)(
        f"{_name(video, packet)} is damaged, or its timestamp is not in the order of the pictures"
    )


def _name(video: Video, packet: int) -> str:
    shown = np.flatnonzero(video.packets == packet)
    what = f"frame {shown[0]:,} ({video.times[shown[0]]:.3f} s)" if len(shown) else "a hidden frame"
    return f"{what} at byte {video.track.offsets[packet]:,}"
