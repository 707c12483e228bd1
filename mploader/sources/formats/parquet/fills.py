"""The `fill_nulls` of `from_parquet`."""

from typing import Any, NamedTuple

import numpy as np

from mploader.data.columns.from_arrow import is_list, is_tensor
from mploader.io.damage import Damage


class Fill(NamedTuple):
    """Arrays of one value each, since unpickling a scalar would import pandas."""

    row: Any
    item: Any = None
    """For the nulls inside lists."""
    tensor: Any = None
    """The column's type, if it is that of tensors. The values are then for their storage."""

    @property
    def kind(self) -> Any:
        return self.row.type if self.tensor is None else self.tensor

    def apply(self, array: Any) -> Any:
        import pyarrow
        from pyarrow import compute

        if self.tensor is not None:
            return self.tensor.wrap_array(Fill(self.row, self.item).apply(array.storage))
        if array.type != self.kind:  # A column of nothing but nulls.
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


def fill_for(field: Any, value: Any) -> Fill:
    """A single value for a column of lists fills their items, and makes a null list an empty one."""
    import pyarrow

    def one(value: Any, kind: Any) -> Any:
        array = pyarrow.array([value], None if pyarrow.types.is_null(kind) else kind)
        if array.null_count or (pyarrow.types.is_integer(kind) and array[0].as_py() != value):
            raise ValueError("it would change")
        return array

    kind = field.type
    try:
        if is_tensor(kind):
            if np.ndim(value):  # It has the axes that users see, and is stored in those of memory.
                value = np.transpose(value, np.argsort(kind.permutation or range(len(kind.shape))))
                value = np.broadcast_to(value, kind.shape).ravel().tolist()
            return fill_for(field.with_type(kind.storage_type), value)._replace(tensor=kind)
        if is_list(kind) and not isinstance(value, (list, tuple, np.ndarray)):
            return Fill(
                one([value] * getattr(kind, "list_size", 0), kind), one(value, kind.value_type)
            )
        return Fill(one(value, kind))
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError):
        raise Damage(
            f"fill_nulls has {value!r} for column {field.name!r}, which holds {kind}"
        ) from None
