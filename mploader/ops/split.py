"""`split`: disjoint parts of an indexed dataset, whose members no epoch and no loader's seed can change."""

import datetime
import math
import numbers
import os
import uuid
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from mploader import arguments
from mploader.data.columns.types import Indices
from mploader.graph import Context, Request, Started
from mploader.graph.failure import preview
from mploader.graph.kernel import Elementwise
from mploader.graph.node import Indexed, Node, Traits, is_endless, walk
from mploader.ops.concatenate import Concatenate
from mploader.ops.ignore_errors import ReplaceErrors
from mploader.ops.needs_index import not_indexed
from mploader.ops.repeat import Repeat
from mploader.ops.slice import Slice
from mploader.ops.zip import Zip
from mploader.order.splits import (
    Identities,
    Texts,
    hashes_of,
    members_by_identity,
    members_by_index,
)
from mploader.sources.identities import text_fields, texts_of
from mploader.terminal import printable


class SplitPart(Indexed):
    """Part `number` of a split into `sizes`. See `order/splits.py`."""

    kind = "split"
    shown: ClassVar[tuple[str, ...]] = ("start", "count", "seed", "by")
    count: int
    traits = Traits(keeps_elements=True)
    start: int
    seed: int
    sizes: tuple[Any, ...]
    number: int
    members: Indices | None
    """Its indices, in one array that workers share. A split by index needs none."""

    @cached_property
    def cardinality(self) -> int:
        return self.count

    @cached_property
    def by(self) -> str:
        if self.members is None:
            return "index"
        return f"identities #{zlib.crc32(self.members.astype('<i8').data):08x}"

    def members_at(self, indices: Indices) -> Indices:
        if self.members is None:
            return members_by_index(indices + self.start, self.input.cardinality, self.seed)
        return self.members[indices].astype(np.int64)

    def get(self, request: Request, context: Context) -> Started:
        return context.start(self.input, request.at(self.members_at(request.indices)))


def check_fixed_order(root: Node, op: str, also: tuple[type[Node], ...] = ()) -> None:
    """Raises unless each index stands for the same sample in every epoch."""
    for node in walk(root):
        label = printable(node.label)
        if not node.indexed:
            raise not_indexed(root, op, "choose the elements by file, or with filter")
        if isinstance(node, also) or node.draws_order:
            label = "sample_from_datasets" if node.kind == "weighted_choices" else label
            raise ValueError(
                f"{op} must come before {label}, after which an index is no longer one sample"
            )
    if is_endless(root):
        raise ValueError(f"{op} needs a finite dataset; move it before repeat()")


def split(node: Node, sizes: Any, seed: int, keys: Iterable[Any] | None) -> list[Node]:
    """`keys` gives what the user's `key` returns for each element."""
    check_fixed_order(node, "split", also=(ReplaceErrors, Repeat))
    if isinstance(sizes, (numbers.Number, str)):
        raise TypeError(
            f"sizes must be a list of counts or of fractions, such as [0.9, 0.1], not {sizes!r}"
        )
    sizes = tuple(sizes)
    counts = counts_of(sizes, node.cardinality)
    members: Sequence[Any] = [None] * len(counts)
    if node.cardinality and (identities := _identities(node, keys)) is not None:
        dtype = np.int32 if node.cardinality < 1 << 31 else np.int64
        members = [each.astype(dtype) for each in members_by_identity(identities, counts, seed)]
        _check_counts(sizes, counts, counts := list(map(len, members)))
    common: Any = {"inputs": (node,), "seed": seed, "sizes": sizes}
    return [
        SplitPart(**common, number=number, start=sum(counts[:number]), count=count, members=own)
        for number, (count, own) in enumerate(zip(counts, members, strict=True))
    ]


def _identities(node: Node, keys: Iterable[Any] | None) -> Identities | None:
    if keys is not None:
        return Identities.of(hashes_of(map(_as_text, keys)))
    if not any(text_fields(each) for each in walk(node) if not each.inputs):
        return None  # Before the indices are listed, of which there may be trillions.
    texts = _texts(node, np.arange(node.cardinality))
    return None if texts is None else texts.identities()


def _texts(node: Node, indices: Indices) -> Texts | None:
    """Of the samples that these elements are made of. No function is called."""
    if not len(indices):
        return None
    if isinstance(node, Elementwise):
        return _texts(node.input, indices)
    if isinstance(node, Slice):
        return _texts(node.input, indices * node.step + node.start)
    if isinstance(node, SplitPart):
        return _texts(node.input, node.members_at(indices))
    if isinstance(node, Zip):
        return next(filter(None, (_texts(each, indices) for each in node.inputs)), None)
    if not isinstance(node, Concatenate):
        return texts_of(node, indices)
    owners, found = np.searchsorted(node.starts, indices, side="right") - 1, None
    for number, each in enumerate(node.inputs):
        rows = np.flatnonzero(owners == number)
        if (own := _texts(each, indices[rows] - node.starts[number])) is not None:
            found = found or Texts.of([None] * len(indices))
            found.hashes[rows], found.paths[rows], found.starts[rows] = own
    return found


def _as_text(key: Any) -> str:
    """Equal for equal keys, whichever library's types they have."""
    if isinstance(key, (str, bytes, os.PathLike)):
        return os.fsdecode(key)
    value = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(value, (tuple, list)):
        return "".join(f"{len(text)}:{text}" for text in map(_as_text, value))
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, (str, bytes)):
        return os.fsdecode(value)
    if isinstance(value, (float, datetime.date, uuid.UUID)) and value == value:
        return str(value)
    raise TypeError(
        f"the key of split must return text, a number, a date, a UUID or a tuple of those, not "
        f"{preview(key)}"
    )


def _check_counts(sizes: Sequence[Any], wanted: list[int], got: list[int]) -> None:
    why = f"split keeps samples of equal identity in one part, which leaves the counts {got}"
    if any(count and not found for count, found in zip(wanted, got, strict=True)):
        raise ValueError(f"{why}. There are too few identities; pass a key that tells more apart")
    if got != wanted and all(isinstance(size, numbers.Integral) for size in sizes):
        raise ValueError(
            f"{why}, and not {wanted}. Give fractions, which need not come out exactly, or a key "
            "that tells the samples apart"
        )


def counts_of(sizes: Sequence[Any], total: int) -> list[int]:
    if all(isinstance(size, numbers.Integral) for size in sizes):
        counts = [arguments.integer("a size", size, least=0) for size in sizes]
        if sum(counts) != total:
            raise ValueError(
                f"the sizes add up to {sum(counts):,}, and the dataset has {total:,} elements"
            )
        return counts
    fractions = [arguments.amount("a size", size) for size in sizes]
    if not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must add up to 1, and these add up to {sum(fractions):g}")
    ends = [*(min(total, round(end * total)) for end in accumulate(fractions[:-1])), total]
    counts = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    if any(fraction and not count for fraction, count in zip(fractions, counts, strict=True)):
        raise ValueError(
            f"the dataset's {total:,} element(s) are too few for the fractions {fractions}"
        )
    return counts
