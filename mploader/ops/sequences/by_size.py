"""`batch_by_size`."""

from functools import partial
from typing import Any

import numpy as np

from mploader.checkpoint.replay.members import of_groups
from mploader.data.columns.form import Form
from mploader.data.columns.padding import Padding
from mploader.data.columns.types import Indices, Rows
from mploader.errors import ElementError
from mploader.graph import Chunk, Context, Failure
from mploader.graph.node import SpecOf, Traits
from mploader.ops.batch import as_list, batch_of, padded_spec, stack_counting
from mploader.ops.sequences.sizes_and_groups import Labelling, as_size, unlabelled
from mploader.ops.sequences.windowed import Windowed
from mploader.order import hashing


class Measure(Labelling):
    kind = "batch_by_size"

    most: float

    def label_of(self, *element: Any) -> float:
        size = as_size(self.fn(*element))
        if size > self.most:
            raise ElementError(
                f"its size is {size}, and a whole batch may have max_total={self.most}; "
                "filter out or cut such elements first"
            )
        if size < 0:
            raise ElementError(f"its size is {size}, and none can be below 0")
        return float(size)


class BatchBySize(Windowed):
    """Without `padding`, a batch is the list of its elements."""

    gives_batches = True
    kind = "batches of similar size"
    shown = ("most", "window", "padding")
    traits = Traits(random=True)
    runs_in_lanes = True
    called = "batch_by_size"

    most: float
    padding: Padding | None
    form: Form

    def spec(self, of: SpecOf) -> Any:
        return self.padding and padded_spec(self.input.input, of, None, self.padding)

    def arrange(self, chunk: Chunk, context: Context) -> Chunk:
        chunk, sizes = unlabelled(chunk, None)
        groups = self._groups(sizes)
        seed = hashing.digest(context.entropy(self, None), context.pass_key, int(chunk.keys[0]))
        order = hashing.permute(np.arange(len(groups)), len(groups), seed)
        groups = [groups[index] for index in order.tolist()]
        combine = (
            as_list
            if self.padding is None
            else partial(stack_counting, self, context, self.padding, self.form)
        )
        batches = [batch_of(self, context, chunk.take(rows), combine) for rows in groups]
        firsts = np.array([rows[0] for rows in groups])
        failed = any(type(batch) is Failure for batch in batches)
        keys, origins, members = chunk.keys[firsts], chunk.origins[firsts], of_groups(chunk, groups)
        return Chunk(Rows(batches), keys, origins, failed=failed, members=members)

    def _groups(self, sizes: list[float]) -> list[Indices]:
        order, firsts = np.argsort(sizes, kind="stable"), [0]
        for index, row in enumerate(order.tolist()):
            if (index - firsts[-1] + 1) * sizes[row] > self.most:
                firsts.append(index)
        return np.split(order, firsts[1:])
