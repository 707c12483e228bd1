"""The layout of one shard.

It has the number of its samples, the offset of each and of its own end, its settings as JSON, and then
the samples. A sample has the sizes of the values that have no fixed one, and then all values. Those
numbers are all `uint32`.
"""

import json
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from mploader.io.damage import Damage, Refusal
from mploader.sources.formats.mds.encodings import PICKLE, decoder_of

HEAD_BYTES = 8
"""The number of samples, and the offset of the first."""
_MOST_SETTINGS_BYTES = 1 << 24


class Columns(NamedTuple):
    """Those of a shard, in the order in which its samples hold them."""

    names: tuple[str, ...]
    encodings: tuple[str, ...]
    sizes: tuple[int | None, ...]
    wanted: tuple[tuple[str, int], ...] = ()
    """Each field of an element, and the index of its column."""


class Shard(NamedTuple):
    """What the index says of one."""

    samples: int
    nbytes: int
    """Once it is unpacked."""
    columns: Columns

    @property
    def table_end(self) -> int:
        return HEAD_BYTES + 4 * self.samples

    def first_offset(self, head: bytes) -> int:
        """Given its first bytes, which it checks."""
        count, first = struct.unpack("<2I", head)
        if not 0 <= first - HEAD_BYTES - 4 * count <= _MOST_SETTINGS_BYTES:
            raise Damage("it does not start as an MDS shard does")
        if count != self.samples:
            raise _mismatch(f"{count:,} samples", f"{self.samples:,}")
        return int(first)

    def check_settings(self, data: bytes) -> None:
        """Given all from its last offset up to its first sample. Reading needs no settings."""
        if (end := int.from_bytes(data[:4], "little")) != self.nbytes:
            raise _mismatch(f"{end:,} bytes by its own account", f"{self.nbytes:,}")
        names, encodings, sizes, _ = self.columns
        listed = own = list(zip(names, encodings, sizes, strict=True))
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            settings = json.loads(data[4:])
            fields = [settings[f"column_{key}"] for key in ("names", "encodings", "sizes")]
            own = list(zip(*fields, strict=True))
        # A user who trusts pickled values gets their bytes by that edit of the index.
        as_bytes = [(name, PICKLE, size) for name, kind, size in listed if kind == "bytes"]
        if [(n, "bytes", s) if (n, e, s) in as_bytes else (n, e, s) for n, e, s in own] != listed:
            raise _mismatch(f"the columns {own}", f"{listed}")


def _mismatch(has: str, listed: str) -> Refusal:
    return Refusal(
        f"it has {has}, and index.json says {listed}. Use the index that was written with this "
        "shard; if that is a merged one, merge it again"
    )


def wrong_offsets() -> Damage:
    return Damage("the shard's table of offsets is damaged")


@lru_cache(64)
def sample_decoder(columns: Columns) -> Callable[[bytes], dict[str, Any]]:
    open_sizes = [index for index, size in enumerate(columns.sizes) if not size]
    head, fixed = struct.Struct(f"<{len(open_sizes)}I"), [size or 0 for size in columns.sizes]
    fields: Any = [(key, at, decoder_of(columns.encodings[at])) for key, at in columns.wanted]

    def decode(data: bytes) -> dict[str, Any]:
        sizes, sample = fixed.copy(), {}
        if len(data) >= head.size:
            for index, size in zip(open_sizes, head.unpack_from(data), strict=True):
                sizes[index] = size
        bounds = list(accumulate(sizes, initial=head.size))
        if bounds[-1] != len(data):
            raise Damage("the sizes of the sample's values do not add up to its own")
        for key, at, value_of in fields:
            try:
                sample[key] = value_of(data[bounds[at] : bounds[at + 1]])
            except (Damage, ValueError, IndexError, ArithmeticError, struct.error) as error:
                raise Damage(
                    f"its {columns.names[at]!r} is no valid {columns.encodings[at]}: {error}"
                ) from None
        return sample

    return decode
