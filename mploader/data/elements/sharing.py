"""Whether results share memory with something that a user's function still holds.

A function that fills one buffer again for each element would change the results that it gave
earlier. Reference counts show whether anything but the results leads to their arrays.
"""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice
from operator import attrgetter, countOf, sub
from typing import Any

import numpy as np

from mploader.data.elements import tensors
from mploader.data.elements.copying import FLAT, IMMUTABLE, MOST_LEVELS, is_flat
from mploader.data.elements.structure import layout_of, types_of

_BUILT_IN = frozenset({dict, tuple})
_CONTAINERS = _BUILT_IN | {list}
_COUNTABLE = _CONTAINERS | {np.ndarray}
_base = attrgetter("base")


def _parts(value: Any) -> list[Any]:
    """What it refers to: a container's items, or the object whose memory an array uses."""
    if type(value) is list:
        return [] if is_flat(value) else value
    if isinstance(value, np.ndarray):
        return [value.base, *value.flat] if value.dtype.kind == "O" else [value.base]
    layout = layout_of(value)
    return [] if layout is None else layout.children(value)


def _changeable(values: list[Any]) -> tuple[list[Any], set[type]]:
    """Those that are not plain values, and their types."""
    kinds = set(map(type, values))
    if kinds <= IMMUTABLE:
        return [], set()
    if not kinds.isdisjoint(IMMUTABLE):
        values = [value for value in values if type(value) not in IMMUTABLE]
    return values, kinds - IMMUTABLE


def _all_parts(values: list[Any], kinds: set[type]) -> list[Any]:
    if kinds <= _BUILT_IN:
        return gc.get_referents(*values)
    if kinds == {np.ndarray} and values and values[0].dtype.kind != "O":
        return list(map(_base, values))
    return [part for value in values for part in _parts(value)]


def _can_change(value: Any, levels: int = MOST_LEVELS) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.flags.writeable)
    if isinstance(value, tuple):
        return levels > 0 and any(_can_change(item, levels - 1) for item in value)
    is_container = type(value) is list or type(value) in FLAT or layout_of(value) is not None
    return is_container or tensors.is_plain_tensor(value)


def _borrows(value: Any) -> bool:
    """Whether it can be changed through an object whose references cannot be counted."""
    if isinstance(value, np.ndarray):
        is_foreign = value.base is not None and not isinstance(value.base, np.ndarray)
        return is_foreign and bool(value.flags.writeable)
    return tensors.is_plain_tensor(value) and not tensors.owns_memory(value)


def _references(values: Iterable[Any]) -> Iterator[int]:
    return map(sys.getrefcount, values)


_ONE_REFERENCE = max(_references([[]]))


def has_other_holders(values: list[Any]) -> bool:
    """Whether anything but the list refers to one of its items."""
    return max(_references(values)) > _ONE_REFERENCE


def _own_their_memory(arrays: list[Any]) -> bool:
    return not [array for array in arrays if array.base is not None]


def _is_new(values: list[Any], kinds: set[type], levels: int = MOST_LEVELS) -> bool:
    """The quick test, which most results pass: each object has one holder apart from the list."""
    if not kinds.isdisjoint(IMMUTABLE):
        if kinds <= IMMUTABLE:
            return True
        values[:] = _changeable(values)[0]
    if not (values and levels):
        return True
    if countOf(_references(values), _ONE_REFERENCE + 1) < len(values):
        return False
    if kinds == {np.ndarray} and values[0].dtype.kind != "O" and _own_their_memory(values):
        return True
    parts = _all_parts(values, kinds)
    if not kinds <= _CONTAINERS and any(map(_borrows, values)):
        return False
    # Records mostly have the same fields, and a field of one type is the quickest to test.
    width, rest = divmod(len(parts), len(values))
    fields = [parts] if rest or width > len(values) else [parts[n::width] for n in range(width)]
    del parts
    return all(_is_new(field, types_of(field), levels - 1) for field in fields)


def is_new_view(results: list[Any], arguments: tuple[Any, ...]) -> bool:
    """Whether the one result is a view of an argument, and only the list holds it.

    Crops and flips are, and `is_held` takes far longer than they do to find that out.
    """
    if type(results[0]) is not np.ndarray or has_other_holders(results):
        return False
    base = results[0].base
    if type(base) is not np.ndarray or base.dtype.hasobject:
        return False
    return any(
        type(each) is np.ndarray and (base is each or base is each.base) for each in arguments
    )


def is_held(results: list[Any], given: list[list[Any]], kinds: set[type] | None = None) -> bool:
    """Whether anything but the list leads to memory of `results` that can change.

    `given` has the function's arguments, in the lists by which the pipeline holds them. The function
    may have put things into them, so what they contain is counted like the rest. `kinds` are the
    results' types, if the caller has them.
    """
    if _is_new(results.copy(), kinds or types_of(results)):
        return False
    objects, inside, has_foreign = _reachable([*results, *chain.from_iterable(given)])
    for values, kinds in map(_changeable, given):
        if np.ndarray in kinds:
            values = values + [value.base for value in values if type(value) is np.ndarray]
        for key in objects.keys() & map(id, values):
            del objects[key]
    outside = map(sub, _references(objects.values()), map(inside.__getitem__, objects))
    shared = list(compress(objects, map(_ONE_REFERENCE.__lt__, outside)))
    return any(_can_change(objects[key]) for key in shared) or (
        has_foreign and any(map(_borrows, objects.values()))
    )


def _reachable(level: list[Any]) -> tuple[dict[int, Any], Counter[int], bool]:
    """The objects by id, how often they refer to each, and whether some are of other kinds."""
    objects, inside, has_foreign = dict[int, Any](), Counter[int](), False
    for _ in range(MOST_LEVELS):
        level, kinds = _changeable(level)
        if not level:
            break
        ids, known = list(map(id, level)), len(objects)
        inside.update(ids)
        objects.update(zip(ids, level, strict=True))
        has_foreign = has_foreign or not kinds <= _COUNTABLE
        level = _all_parts(list(islice(objects.values(), known, None)), kinds)
    return objects, inside, has_foreign


def repeats_memory(values: list[Any]) -> bool:
    """Whether two of the arrays, tensors or containers in `values` start at the same address."""
    for _ in range(MOST_LEVELS):
        values, kinds = _changeable(values)
        if not values:
            break
        addresses = list(filter(None, map(_address, values)))
        if len(set(addresses)) < len(addresses):
            return True
        containers = [value for value in values if not hasattr(type(value), "shape")]
        values = _all_parts(containers, kinds)
    return False


def _address(value: Any) -> int | None:
    if type(value) is dict:
        return id(value)
    if isinstance(value, np.ndarray):
        return id(value) if value.base is None else value.ctypes.data
    if type(value) is tuple:
        return None
    if tensors.is_plain_tensor(value):
        return int(value.data_ptr())
    return id(value) if _can_change(value) else None
