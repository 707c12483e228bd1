"""One schema for Parquet or Arrow files whose columns differ, and their arrays in its types."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mploader.data.columns.arrow import arrow_of, numbers_of
from mploader.data.columns.from_arrow import is_list
from mploader.data.columns.types import offsets_of
from mploader.io.damage import Refusal
from mploader.sources.formats.column_names import normal

UNIFY_ADVICE = "Leave it out with columns=. For Parquet, unify=False keeps each file's own types"


class Unified:
    """The columns of several schemas, each of which comes with a file that has it.

    Names that differ only in letter case or spacing are one column, unless a schema has both.
    """

    def __init__(self, schemas: Sequence[tuple[Any, object]], partitions: Any) -> None:
        import pyarrow

        self._exact = set[str]()
        for schema in [*(schema for schema, _ in schemas), partitions]:
            spellings = defaultdict[str, set[str]](set)
            for name in schema.names:
                spellings[normal(name)].add(name)
            self._exact.update(key for key, names in spellings.items() if len(names) > 1)
        fields: dict[str, Any] = {}
        firsts: dict[str, str] = {}
        self.conflicts: dict[str, str] = {}
        """For each column whose types no one type holds, where those are."""
        for schema, file in schemas:
            for field in schema:
                key, kind = self._key(field.name), plain_type(field.type)
                known = fields.setdefault(key, field.with_type(kind))
                if not pyarrow.types.is_null(kind):
                    firsts.setdefault(key, f"{field.type} in {file}")
                if (common := _common_type(known.type, kind)) is not None:
                    fields[key] = known.with_type(common)
                else:
                    self.conflicts.setdefault(
                        known.name, f"{firsts[key]}, and {field.type} in {file}"
                    )
        for field in partitions:
            fields.setdefault(self._key(field.name), field)
        self.schema = pyarrow.schema(fields.values())

    def _key(self, name: str) -> str:
        return name if normal(name) in self._exact else normal(name)

    def names_in(self, schema: Any) -> dict[str, str]:
        """For each of its columns that a file's schema has, the name there."""
        own = {self._key(name): name for name in schema.names}
        return {name: own[key] for name in self.schema.names if (key := self._key(name)) in own}


def _common_type(one: Any, other: Any) -> Any:
    import pyarrow

    if one == other:
        return one
    schemas = [pyarrow.schema([("", kind)]) for kind in (one, other)]
    try:
        common = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pyarrow.ArrowException:
        return None
    is_rounded = any(map(pyarrow.types.is_decimal, (one, other))) and pyarrow.types.is_floating(
        common
    )
    return None if is_rounded else common


def _is_list_view(kind: Any) -> bool:
    return str(kind).startswith(("list_view<", "large_list_view<"))


def plain_type(kind: Any, dictionaries: bool = False) -> Any:
    """The type without views, for which pyarrow lacks most functions; and without `dictionaries`."""
    import pyarrow
    from pyarrow import types

    def below(field: Any) -> Any:
        return field.with_type(plain_type(field.type, dictionaries))

    if types.is_dictionary(kind) and not dictionaries:
        return plain_type(kind.value_type)
    if types.is_struct(kind):
        return pyarrow.struct(map(below, kind))
    if _is_list_view(kind) or types.is_large_list(kind):
        return pyarrow.large_list(below(kind.value_field))
    if is_list(kind):
        return pyarrow.list_(below(kind.value_field), getattr(kind, "list_size", -1))
    views = {"string_view": pyarrow.large_string(), "binary_view": pyarrow.large_binary()}
    return views.get(str(kind), kind)


def in_type(array: Any, field: Any) -> Any:
    """A file's array in the type of a unified field. Raises `Refusal` rather than change a value."""
    import pyarrow

    if array.type == field.type:
        return array
    if pyarrow.types.is_null(array.type):
        return pyarrow.nulls(len(array), field.type)
    try:
        return _without_list_views(array).cast(field.type)
    except pyarrow.ArrowInvalid as error:
        raise Refusal(
            f"column {field.name!r} holds {array.type} here, and {field.type} in the table as a whole, "
            f"which would change a value ({error}). {UNIFY_ADVICE}"
        ) from None


def parsed(texts: Any, kind: Any) -> Any:
    """Partition values in a type. A time that states no offset is in that type's zone."""
    import pyarrow

    try:
        return texts.cast(kind)
    except pyarrow.ArrowInvalid:
        if not getattr(kind, "tz", None):
            raise
    from pyarrow import compute

    return compute.assume_timezone(texts.cast(pyarrow.timestamp(kind.unit)), kind.tz)


def _without_list_views(array: Any) -> Any:
    """pyarrow's cast of those reads past the end of their offsets."""
    import pyarrow

    kind = array.type
    if "list_view<" not in str(kind):
        return array
    if pyarrow.types.is_struct(kind):
        fields = list(map(_without_list_views, array.flatten()))
        return pyarrow.StructArray.from_arrays(fields, [f.name for f in kind], mask=array.is_null())
    if not (_is_list_view(kind) or is_list(kind)):
        return array
    offsets = arrow_of(offsets_of(numbers_of(array.value_lengths().fill_null(0))))
    values = _without_list_views(array.flatten())
    return pyarrow.LargeListArray.from_arrays(offsets, values, mask=array.is_null())
