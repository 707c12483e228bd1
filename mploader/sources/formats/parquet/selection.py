"""What `from_parquet` was asked for, applied to the batches that pyarrow reads."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mploader.checkpoint.envelope import short_hash
from mploader.data.columns.arrow import arrow_spec, from_arrow, is_list, is_tensor, numbers_of
from mploader.data.columns.types import Array, Column, Record
from mploader.data.elements.structure import Layout
from mploader.io.damage import Damage
from mploader.sources.formats.column_names import column_indices
from mploader.sources.formats.parquet.folders import Partition


class Wanted(NamedTuple):
    columns: Sequence[str] | None
    filters: Any
    fill_nulls: Mapping[str, Any]
    arrays: bool

    @property
    def settings(self) -> str:
        if not self.has_filter:
            return ""
        return f"filters #{short_hash(json.dumps(self.filters, default=_spelled))[:8]}"

    @property
    def has_filter(self) -> bool:
        return self.filters is not None


def check_filters(filters: Any) -> None:
    from pyarrow.parquet import filters_to_expression

    try:
        expression = filters_to_expression(filters)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            'filters must be a list such as [("age", ">", 3)], or an expression of pyarrow.compute; '
            f"{filters!r} is not ({error})"
        ) from None
    if re.search(r"= null\b", str(expression)):
        raise ValueError(
            "nothing is equal or unequal to None; "
            "use pyarrow.compute.field(name).is_valid() as filters"
        )


def _spelled(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, (set, frozenset)) else str(value)


class Selection:
    """For the files of one Arrow schema. Raises `Damage` if that does not fit what is wanted.

    `partitions` has a row for each file that was found, and a `file` is the number of its row.
    """

    def __init__(self, wanted: Wanted, stored: Any, partitions: Any) -> None:
        import pyarrow

        self._arrays, self._wanted = wanted.arrays, wanted
        own = set(stored.names)
        extra = [field for field in partitions.schema if field.name not in own]
        self._partitions = {field.name: partitions.column(field.name) for field in extra}
        self._whole = pyarrow.schema([*stored, *extra])
        names = self._whole.names
        self._keys = tuple(names if wanted.columns is None else wanted.columns)
        self._fields = [self._whole.field(index) for index in column_indices(names, self._keys)]
        self._fills = {
            names[index]: _fill(self._whole.field(index), value)
            for index, value in zip(
                column_indices(names, wanted.fill_nulls), wanted.fill_nulls.values(), strict=True
            )
        }
        self._filter, self._tested = None, list[str]()
        if wanted.has_filter:
            self._filter, self._tested = _bound(wanted.filters, self._whole)
        needed = dict.fromkeys([*(field.name for field in self._fields), *self._tested])
        self.stored_names = [name for name in needed if name in own]
        self.tests_rows = not own.isdisjoint(self._tested)
        """Whether the filter looks at more than partitions."""

    @property
    def settings(self) -> tuple[Any, ...]:
        """All that decides its elements, apart from the files."""
        return self._wanted, {name: each.to_pylist() for name, each in self._partitions.items()}

    @property
    def schema(self) -> dict[str, Any]:
        kinds = (
            self._fills[f.name].kind if f.name in self._fills else f.type for f in self._fields
        )
        return {
            key: arrow_spec(kind, self._arrays) for key, kind in zip(self._keys, kinds, strict=True)
        }

    @property
    def flat_tensors(self) -> list[str]:
        return [field.name for field in self._fields if is_tensor(field.type) and not self._arrays]

    def may_have_rows(self, file: int) -> bool:
        """Judged by the file's partition alone, so that this never depends on pyarrow's version."""
        import pyarrow.dataset

        guarantee = self._guarantee(file)
        fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(
            pyarrow.py_buffer(b""), partition_expression=guarantee
        )
        files = pyarrow.dataset.FileSystemDataset([fragment], self._whole, fragment.format)
        return bool(list(files.get_fragments(self._filter)))

    def _guarantee(self, file: int) -> Any:
        from pyarrow import compute

        result = compute.scalar(True)
        for name, column in self._partitions.items():
            value = column[file]
            result &= (
                compute.field(name) == value if value.is_valid else compute.field(name).is_null()
            )
        return result

    def groups_with_rows(self, stream: Any, file: int) -> set[int]:
        """The row groups whose statistics do not rule out a match."""
        import pyarrow.dataset

        fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(
            stream, partition_expression=self._guarantee(file)
        )
        return {group.id for group in fragment.subset(self._filter, self._whole).row_groups}

    def _array(self, batch: Any, name: str, file: int) -> Any:
        import pyarrow

        if name in self._partitions:
            return pyarrow.repeat(self._partitions[name][file], batch.num_rows)
        return batch.column(name)

    def column(self, batch: Any, file: int) -> Column:
        fields = []
        for field in self._fields:
            array = self._array(batch, field.name, file)
            array = self._fills[field.name].apply(array) if field.name in self._fills else array
            fields.append(from_arrow(array, self._arrays))
        return Record(Layout(dict, self._keys), fields, batch.num_rows)

    def mask(self, batch: Any, file: int) -> Array:
        import pyarrow

        table = pyarrow.table({name: self._array(batch, name, file) for name in self._tested})
        return numbers_of(_evaluated(self._filter, table).combine_chunks().fill_null(False))


def _evaluated(expression: Any, table: Any) -> Any:
    from pyarrow import acero

    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions([expression])),
    ]
    return acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)


def _bound(filters: Any, schema: Any) -> tuple[Any, list[str]]:
    """The filters as an expression, and the columns that it needs, which pyarrow does not tell."""
    import pyarrow
    from pyarrow.parquet import filters_to_expression

    def trouble(names: list[str]) -> Exception | None:
        try:
            kind = _evaluated(
                expression, pyarrow.schema(map(schema.field, names)).empty_table()
            ).type
        except (pyarrow.ArrowException, KeyError) as error:
            return error
        return (
            None
            if pyarrow.types.is_boolean(kind)
            else TypeError(f"they give {kind}, not a truth value")
        )

    expression = filters_to_expression(filters)
    text = str(expression)
    mentioned = [name for name in schema.names if name in text]
    names = mentioned if trouble(mentioned) is None else schema.names
    if (error := trouble(names)) is not None:
        raise Damage(f"filters do not fit the columns {schema.names}: {str(error).splitlines()[0]}")
    for name in list(names):
        if len(names) > 1 and trouble(fewer := [other for other in names if other != name]) is None:
            names = fewer
    return expression, names or schema.names[:1]


class _Fill(NamedTuple):
    """Arrays of one value each, since unpickling a scalar would import pandas."""

    row: Any
    item: Any = None
    """For the nulls inside lists."""

    @property
    def kind(self) -> Any:
        return self.row.type

    def apply(self, array: Any) -> Any:
        import pyarrow
        from pyarrow import compute

        if array.type != self.kind:  # A dictionary, or a column of nothing but nulls.
            array = array.cast(self.kind)
        if array.null_count:
            array = compute.coalesce(array, self.row[0])
        if self.item is not None and array.flatten().null_count:
            items = compute.coalesce(array.values, self.item[0])
            buffers = array.buffers()[: self.kind.num_buffers]
            array = pyarrow.Array.from_buffers(
                self.kind, len(array), buffers, offset=array.offset, children=[items]
            )
        return array


def _fill(field: Any, value: Any) -> _Fill:
    """A single value for a column of lists fills their items, and makes a null list an empty one."""
    import pyarrow

    def one(value: Any, kind: Any) -> Any:
        array = pyarrow.array([value], None if pyarrow.types.is_null(kind) else kind)
        if array.null_count or (pyarrow.types.is_integer(kind) and array[0].as_py() != value):
            raise ValueError("it would change")
        return array

    kind = field.type.value_type if pyarrow.types.is_dictionary(field.type) else field.type
    try:
        if is_list(kind) and not isinstance(value, (list, tuple, np.ndarray)):
            return _Fill(
                one([value] * getattr(kind, "list_size", 0), kind), one(value, kind.value_type)
            )
        return _Fill(one(value, kind))
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError):
        raise Damage(
            f"fill_nulls has {value!r} for column {field.name!r}, which holds {kind}"
        ) from None


def partition_table(partitions: Sequence[Partition]) -> Any:
    import pyarrow

    columns = {key: [partition[key] for partition in partitions] for key in partitions[0]}
    return pyarrow.record_batch(
        [
            pyarrow.array(values, pyarrow.string() if str in map(type, values) else pyarrow.int32())
            for values in columns.values()
        ],
        names=list(columns),
    )
