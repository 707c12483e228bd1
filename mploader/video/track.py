"""What a container says of its video track."""

from typing import NamedTuple

from mploader.data.columns.types import Array
from mploader.io.damage import Damage
from mploader.media.containers import MOST_PIXELS
from mploader.sources.formats.images.pixels import Orientation

MOST_FRAMES = 1 << 23
UNSPECIFIED = 2
"""Of a colour matrix, as ITU-T H.273 numbers them."""


class Edit(NamedTuple):
    """Shows the frames whose timestamps are from `start` up to `end`, from the moment `at` on."""

    at: float
    start: float
    end: float


class Track(NamedTuple):
    """The arrays have an entry for each packet, in the order of decoding. Times are in ticks."""

    stream: int
    """Its number among the file's video tracks."""
    offsets: Array
    sizes: Array
    timestamps: Array
    is_key: Array
    ticks_a_second: float
    last_duration: float
    """That of the last frame, or 0."""
    orientation: Orientation
    matrix: int = UNSPECIFIED
    is_full_range: bool = False
    edits: tuple[Edit, ...] = ()
    setups: tuple[tuple[int, bytes], ...] = ()
    """Where the codec's setup changes on the way: each one's first packet, and its extradata."""
    prefix: bytes = b""
    """What the container has taken off the start of every packet."""
    frameless: frozenset[int] = frozenset()
    """Packets that only later ones refer to."""


def orientation_of(matrix: Array) -> Orientation:
    """The nearest quarter turn and mirroring to the 2 x 2 part of a display matrix."""
    (a, b), (c, d) = matrix.tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


def check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise Damage(
            f"its header declares frames of {width:,} x {height:,} pixels, and the limit is "
            f"{MOST_PIXELS:,} pixels"
        )


def check_count(frames: int, file_size: int = MOST_FRAMES) -> None:
    if frames > (most := min(MOST_FRAMES, file_size)):
        raise Damage(f"its header declares {frames:,} frames, and it can have {most:,} at most")


def cut_off(needed: int, size: int) -> Damage:
    return Damage(f"the file is cut off: it has {size:,} bytes, and refers to byte {needed:,}")


def no_video() -> Damage:
    return Damage("it has no video stream")
