"""Elements as an Arrow array, and the *encoding* that tells how to get their own types back.

An encoding is a list, of one of these kinds:

    ["none"]
    ["values"]                          text, bytes, times and decimals, as Arrow converts them
    ["surrogates"]                      text that is not valid Unicode, as bytes by "surrogatepass"
    ["digits"]                          integers past 64 bits, as text
    ["numbers", rows, dtype, shape]     fixed-size lists; `rows` is the `row_type` of a `Dense`
    ["runs", as_arrays, encoding]           lists, or arrays of which only the first axis varies
    ["shaped", of_objects, encoding]        other arrays: a struct of `shape` and flat `values`
    ["record", class, keys, encodings]      a struct; see `classes.py`
    ["pairs", class, encoding]              dicts whose keys vary, as lists of keys and values
    ["optional", encoding]                  with nulls for None
    ["either", encodings]                   a dense union
"""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.arrow import TextColumn, arrow_of
from mploader.data.columns.convert import to_columns
from mploader.data.columns.types import (
    ARRAYS,
    SCALARS,
    Array,
    Column,
    Dense,
    RaggedColumn,
    Record,
    Rows,
    offsets_of,
)
from mploader.data.elements import tensors
from mploader.data.elements.structure import Layout
from mploader.errors import ElementTypeError
from mploader.graph.failure import preview
from mploader.store.format.classes import class_name

Encoding = list[Any]

_MOST_LEVELS = 48
"""Arrow's own limit is 64."""
_MOST_KINDS, _MOST_KEY_SETS = 127, 8
_JSON_KEYS = frozenset({str, int, bool, type(None)})


class Encoded(NamedTuple):
    array: Any
    encoding: Encoding


class _Path(NamedTuple):
    text: str = "element"
    level: int = 0

    def below(self, text: str | None = None) -> "_Path":
        if self.level == _MOST_LEVELS:
            raise ElementTypeError(
                f"a store takes {_MOST_LEVELS} levels of nesting, and the element has more"
            )
        return _Path(text or self.text, self.level + 1)


def encode(column: Column) -> Encoded:
    return _encode(column, _Path())


def _encode(column: Column, path: _Path) -> Encoded:
    column = to_columns(column, keep_order=False, levels=1)
    if isinstance(column, Dense) and not column.dtype.hasobject:
        return _numbers(column.array, column.row_type)
    if isinstance(column, RaggedColumn) and not (column.as_arrays and column.dense.dtype.hasobject):
        return _runs(column, path)
    if isinstance(column, Record) and _has_plain_keys(column.layout):
        return _record(column, path)
    if isinstance(column, TextColumn) and not column.batch_size and not column.array.null_count:
        return Encoded(column.array, ["values"])
    items, groups = column.rows(), defaultdict[Any, list[int]](list)
    if len(kinds := set(map(type, items))) == 1 and kinds <= {str, bytes, list}:
        return _alike(items, path)
    key_sets = {tuple(item) for item in items if type(item) in (dict, OrderedDict)}
    for row, item in enumerate(items):
        groups[_kind_of(item, len(key_sets) <= _MOST_KEY_SETS)].append(row)
    if len(groups) <= 1:
        return _alike(items, path)
    return _either(items, list(groups.values()), path)


def _has_plain_keys(layout: Layout) -> bool:
    return _JSON_KEYS.issuperset(map(type, layout.keys))


def _kind_of(item: Any, by_keys: bool) -> Any:
    """Equal for items that one Arrow type can hold."""
    kind = type(item)
    if kind in (dict, OrderedDict):
        return kind, by_keys and tuple((type(key), key) for key in item)
    if kind is tuple:
        return kind, len(item)
    if isinstance(item, (np.str_, np.bytes_)):
        return kind
    if isinstance(item, (np.ndarray, np.generic)) or tensors.is_tensor(item):
        return kind, item.dtype
    return kind, str(getattr(item, "tzinfo", None))


def _alike(items: list[Any], path: _Path) -> Encoded:
    import pyarrow

    kind = type(items[0]) if items else type(None)
    if kind is type(None):
        return Encoded(pyarrow.nulls(len(items)), ["none"])
    if kind is list:
        flat = Rows(list(chain.from_iterable(items)))
        return _runs(RaggedColumn(flat, offsets_of(list(map(len, items))), False), path)
    if kind is int:
        return Encoded(_text(list(map(str, items))).array, ["digits"])
    if kind in (str, bytes):
        return _text(items)
    if kind in (dict, OrderedDict):
        pairs = _encode(Rows([list(item.items()) for item in items]), path.below())
        return Encoded(pairs.array, ["pairs", class_name(Layout(kind, ())), pairs.encoding])
    if issubclass(kind, np.generic) and not items[0].dtype.hasobject:
        return _numbers(np.array(items), SCALARS)
    if kind in (np.ndarray, np.memmap) and (
        items[0].dtype.kind == "O" or not items[0].dtype.hasobject
    ):
        return _shaped(items, ARRAYS, path)
    if all(map(tensors.is_plain_tensor, items)):
        return _shaped(list(map(tensors.as_array, items)), tensors.dtype_name(items[0]), path)
    return _values(items, path)


def _numbers(array: Array, rows: str) -> Encoded:
    import pyarrow

    dtype, values = array.dtype, arrow_of(array.reshape(-1))
    for axis in range(array.ndim - 1, 0, -1):
        kind, count = (
            pyarrow.list_(values.type, array.shape[axis]),
            int(np.prod(array.shape[:axis])),
        )
        values = pyarrow.Array.from_buffers(kind, count, [None], children=[values])
    is_added = dtype.type.__module__ == "ml_dtypes"
    name = ["ml_dtypes", dtype.name] if is_added else ["numpy", np.lib.format.dtype_to_descr(dtype)]
    return Encoded(values, ["numbers", rows, name, list(array.shape[1:])])


def _lists(offsets: Array, values: Any) -> Any:
    import pyarrow

    return pyarrow.LargeListArray.from_arrays(arrow_of(offsets), values)


def _struct(count: int, pairs: list[tuple[str, Any]]) -> Any:
    import pyarrow

    kind = pyarrow.struct([(name, array.type) for name, array in pairs])
    return pyarrow.Array.from_buffers(kind, count, [None], children=[array for _, array in pairs])


def _runs(column: RaggedColumn, path: _Path) -> Encoded:
    values = _encode(column.values, path.below(f"{path.text}[...]"))
    return Encoded(
        _lists(column.offsets, values.array), ["runs", column.as_arrays, values.encoding]
    )


def _shaped(arrays: list[Array], rows: str, path: _Path) -> Encoded:
    flat = np.concatenate([array.reshape(-1) for array in arrays], dtype=arrays[0].dtype)
    inner = path.below(f"{path.text}[...]").below()
    values = _encode(Rows(flat.tolist()), inner) if flat.dtype.hasobject else _numbers(flat, rows)
    sizes = np.fromiter(chain.from_iterable(array.shape for array in arrays), np.int64)
    fields = {
        "shape": _lists(offsets_of([array.ndim for array in arrays]), arrow_of(sizes)),
        "values": _lists(offsets_of([array.size for array in arrays]), values.array),
    }
    return Encoded(
        _struct(len(arrays), list(fields.items())),
        ["shaped", flat.dtype.hasobject, values.encoding],
    )


def _record(column: Record, path: _Path) -> Encoded:
    layout = column.layout
    fields = [
        _encode(field, path.below(layout.path(path.text, key)))
        for key, field in zip(layout.keys, column.fields, strict=True)
    ]
    names = map(_field_name, getattr(layout.kind, "_fields", layout.keys))
    array = _struct(len(column), [(n, f.array) for n, f in zip(names, fields, strict=True)])
    return Encoded(
        array, ["record", class_name(layout), list(layout.keys), [f.encoding for f in fields]]
    )


def _field_name(key: Any) -> str:
    """The name of a field in Arrow, which is only for other readers."""
    return str(key).encode(errors="backslashreplace").decode()


def _either(items: list[Any], groups: list[list[int]], path: _Path) -> Encoded:
    import pyarrow

    if len(groups) > _MOST_KINDS:
        raise ElementTypeError(f"{path.text} has over {_MOST_KINDS} types, which no store can hold")
    parts = [_encode(Rows([items[row] for row in rows]), path.below()) for rows in groups]
    # Arrow writes up to 63 bytes from past the end of a sliced union's type ids, so those are zeros.
    which = np.zeros(len(items) + 64, np.int8)[: len(items)]
    offsets = np.empty(len(items), np.int32)
    for index, rows in enumerate(groups):
        which[rows], offsets[rows] = index, np.arange(len(rows))
    encodings = [part.encoding for part in parts]
    if len(parts) == 2 and ["none"] in encodings:
        present = 1 - encodings.index(["none"])
        buffers = [arrow_of(each).buffers()[1] for each in (which == present, offsets)]
        indices = pyarrow.Array.from_buffers(pyarrow.int32(), len(items), buffers)
        array = parts[present].array.take(indices)
        return Encoded(array, ["optional", encodings[present]])
    arrays = [part.array for part in parts]
    union = pyarrow.UnionArray.from_dense(arrow_of(which), arrow_of(offsets), arrays)
    return Encoded(union, ["either", encodings])


def _text(items: list[Any]) -> Encoded:
    """From buffers, since `pyarrow.array` would have every worker import pandas."""
    import pyarrow

    is_text = type(items[0]) is str
    try:
        encoded = list(map(str.encode, items)) if is_text else items
    except UnicodeError:
        # JSON may hold half of an emoji, and a file's name any bytes. Arrow's text may not.
        as_bytes = _text([item.encode("utf-8", "surrogatepass") for item in items])
        return Encoded(as_bytes.array, ["surrogates"])
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(items)))
    kind = pyarrow.large_string() if is_text else pyarrow.large_binary()
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(b"".join(encoded))]
    return Encoded(pyarrow.Array.from_buffers(kind, len(items), buffers), ["values"])


def _values(items: list[Any], path: _Path) -> Encoded:
    """Whatever else Arrow gives back as it was."""
    import pyarrow

    first = items[0]
    kind = pyarrow.timestamp("ns", first.tzinfo) if hasattr(first, "nanosecond") else None
    try:
        array = pyarrow.array(items, kind)
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError):
        raise _refusal(path, first) from None
    for item, back in zip(items, array.to_pylist(), strict=True):
        if type(item) is not type(back) or item != back:
            raise _refusal(path, item)
    return Encoded(array, ["values"])


def _refusal(path: _Path, item: Any) -> ElementTypeError:
    advice = "turn it into arrays, numbers, text or bytes first, in a map"
    if isinstance(item, Mapping):
        advice = "make it a plain dict first, as with map(dict)"
    elif tensors.is_tensor(item):
        advice = "make it a plain tensor in main memory first, as with detach().cpu()"
    return ElementTypeError(
        f"cannot store {path.text}, a {type(item).__name__} ({preview(item)}): stores hold no pickles, "
        f"so {advice}"
    )
