"""What `from_parquet` or `from_arrow` was asked for, applied to the arrays that pyarrow reads."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.arrow import arrow_of, is_text
from mploader.data.columns.from_arrow import arrow_spec, from_arrow, is_list, is_number
from mploader.data.columns.types import Array, Column, Indices, Record
from mploader.data.elements.structure import Layout
from mploader.errors import SourceError
from mploader.io.damage import Damage
from mploader.sources.formats.column_names import column_indices
from mploader.sources.formats.parquet.fills import fill_for
from mploader.sources.formats.parquet.filters import RowFilter
from mploader.sources.formats.parquet.schemas import UNIFY_ADVICE, Unified, in_type
from mploader.terminal import printable

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_HF_TENSOR = re.compile(r"datasets\.features\.features\.Array\dDExtensionType")


class Wanted(NamedTuple):
    columns: Sequence[str] | None
    filters: Any
    fill_nulls: Mapping[str, Any]
    arrays: bool
    unify: bool
    int96_unit: str | None


class Query:
    """What is wanted of a unified schema. Raises `Damage` if that does not have it."""

    def __init__(self, wanted: Wanted, unified: Unified, partitions: Any) -> None:
        self.wanted, self.unified = wanted, unified
        schema, names = unified.schema, unified.schema.names
        every = [name for name in names if not _UNNAMED_INDEX.fullmatch(name)]
        self.keys = tuple(every if wanted.columns is None else wanted.columns)
        self.fields = [schema.field(index) for index in column_indices(names, self.keys)]
        self.arrays = [wanted.arrays or _is_hf_tensor(field) for field in self.fields]
        self.names = [field.name for field in self.fields]
        """As the schema spells them. The `keys` are as the user does."""
        self._check_conflicts(self.names)
        self.is_flat = all(_is_flat(field.type) for field in self.fields)
        """Whether its columns are of the usual types, which take no Python object for each row."""
        filled = map(schema.field, column_indices(names, wanted.fill_nulls))
        pairs = zip(filled, wanted.fill_nulls.values(), strict=True)
        self.fills = {field.name: fill_for(field, value) for field, value in pairs}
        has_filter = wanted.filters is not None
        self.filter = RowFilter(wanted.filters, schema, partitions) if has_filter else None
        self.tested = self.filter.names if self.filter else []
        self._check_conflicts(self.tested)

    def _check_conflicts(self, names: list[str]) -> None:
        for name in names:
            if conflict := self.unified.conflicts.get(name):
                raise SourceError(printable(f"column {name!r} holds {conflict}. {UNIFY_ADVICE}"))

    @property
    def schema(self) -> dict[str, Any]:
        kinds = (self.fills[f.name].kind if f.name in self.fills else f.type for f in self.fields)
        return dict(zip(self.keys, map(arrow_spec, kinds, self.arrays), strict=True))


def _is_flat(kind: Any) -> bool:
    from pyarrow import types

    if is_list(kind):
        return is_number(kind.value_type) or is_text(kind.value_type)
    return is_number(kind) or is_text(kind) or types.is_timestamp(kind) or types.is_date(kind)


def _is_hf_tensor(field: Any) -> bool:
    """The type is known to pyarrow only once `datasets` has been imported."""
    name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    return bool(_HF_TENSOR.fullmatch(getattr(field.type, "extension_name", name)))


class Selection:
    """A query, for the files of one stored schema.

    `partitions` has a row for each file that was found, and a `file` is the number of its row.
    `only_in_paths` are those of its columns that no file stores.
    """

    def __init__(self, query: Query, stored: Any, partitions: Any, only_in_paths: set[str]) -> None:
        self.query, unified = query, query.unified
        needed = dict.fromkeys([*query.names, *query.tested])
        self._needed = list(map(unified.schema.field, needed))
        self._stored, in_paths = unified.names_in(stored), unified.names_in(partitions.schema)
        self._partitions = {name: partitions.column(own) for name, own in in_paths.items()}
        self.stored_names = [self._stored[name] for name in needed if name in self._stored]
        for name in self.stored_names:
            if (count := len(stored.get_all_field_indices(name))) > 1:
                raise Damage(f"the file has {count} columns called {name!r}")
        self._as_stored = {
            field.name: own
            for field in self._needed
            if (own := self._stored.get(field.name)) is not None
            and is_number(field.type)
            and stored.field(own).type == field.type
        }
        """Columns of numbers that need no cast. To ask each array would be slow in a wide table."""
        self.may_be_coded = {
            own
            for field in self._needed
            if (own := self._stored.get(field.name)) is not None
            and is_text(field.type)
            and field.name not in (*query.tested, *query.fills)
            and field.type == _value_type(stored.field(own).type)
        }
        """The stored columns of text that `column` takes as dictionaries too."""
        self._names = list(needed)
        self.tests_rows = not only_in_paths.issuperset(query.tested)
        """Whether the filter looks at more than partitions."""
        named = [*query.tested, *query.fills, *(() if query.wanted.columns is None else needed)]
        self.lacks = [name for name in named if name not in self._stored and name not in in_paths]
        """The columns that an argument names, and that are null because these files do not have them."""
        self.added_row_bytes = sum(fill.row.nbytes for fill in query.fills.values()) + sum(
            _null_bytes(field.type) for field in self._needed if field.name not in self._stored
        )
        """How much larger than in the file a row may get."""

    @property
    def settings(self) -> tuple[Any, ...]:
        """All that decides its elements, apart from the files."""
        partitions = {
            name: each.cast("string").to_pylist() for name, each in self._partitions.items()
        }
        return self.query.wanted, [str(field) for field in self._needed], partitions

    def arrays_of(
        self, stored: Mapping[str, Any], count: int, file: int | Indices, coded: Container[str] = ()
    ) -> dict[str, Any]:
        """The columns that are kept or tested, in their unified types unless they are `coded`.

        `file` is that of all rows, or of each.
        """
        import pyarrow

        arrays = {}
        for name, field in zip(self._names, self._needed, strict=True):
            if name in self._as_stored:
                arrays[name] = stored[self._as_stored[name]]
            elif (own := self._stored.get(name)) is not None:
                arrays[name] = stored[own] if own in coded else in_type(stored[own], field)
            elif name in self._partitions:
                files = arrow_of(np.broadcast_to(file, count))
                arrays[name] = in_type(self._partitions[name].take(files), field)
            else:
                arrays[name] = in_type(pyarrow.nulls(count), field)
        return arrays

    def column(self, arrays: dict[str, Any], count: int) -> Column:
        query, fields = self.query, []
        for name, as_arrays in zip(query.names, query.arrays, strict=True):
            array, fill = arrays[name], query.fills.get(name)
            fields.append(from_arrow(array if fill is None else fill.apply(array), as_arrays))
        return Record(Layout(dict, query.keys), fields, count)

    def mask(self, arrays: dict[str, Any]) -> Array | None:
        return self.query.filter.mask(arrays) if self.query.filter and self.tests_rows else None


def _value_type(kind: Any) -> Any:
    import pyarrow

    return kind.value_type if pyarrow.types.is_dictionary(kind) else kind


def _null_bytes(kind: Any) -> int:
    """A null tensor takes as much room as any other."""
    import pyarrow

    return int(pyarrow.nulls(1, kind).nbytes)
