"""Running a pipeline in the consumer's own thread."""

import threading
from collections.abc import Generator, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from mploader import arguments
from mploader.data.elements.spec import spec_of
from mploader.graph import Context, Position
from mploader.graph.context import Execution
from mploader.graph.cursor import Pause
from mploader.graph.node import INFINITE, Node, limit_of
from mploader.graph.numbering import number_ops
from mploader.io.remote.access import Access
from mploader.ops.slice import Take
from mploader.runtime.delivery.feed import NO_SKIPPING, Handover, ReadyChunk, Reopen, Skipping
from mploader.runtime.delivery.iterator import ConsumerCounters, Delivery, Elements
from mploader.runtime.delivery.output import Output
from mploader.terminal import printable

_POLL_SECONDS = 0.001


class InlineFeed:
    """Implements `Feed`."""

    def __init__(
        self,
        root: Node,
        context: Context,
        position: Position,
        output: Output | None = None,
        access: Access | None = None,
        skipping: Skipping = NO_SKIPPING,
    ) -> None:
        self._access, self.handover = access, Handover(output, skipping)
        # The generator must not hold this object, or dropping that would not end it.
        self._superseded = threading.Event()
        self._chunks = self._run(root, context, position, self.handover, self._superseded)

    @staticmethod
    def _run(
        root: Node,
        context: Context,
        position: Position,
        handover: Handover,
        stop: threading.Event,
    ) -> Generator[ReadyChunk, None, None]:
        with context.read(root, position) as reader:
            while not (reader.drained or stop.is_set()):
                if not reader.available and reader.poll() is Pause.WAITING:
                    stop.wait(_POLL_SECONDS)  # For other ranks, since there are no workers.
                yield from handover.take(reader, context)

    def get(self) -> ReadyChunk | None:
        with nullcontext() if self._access is None else self._access.in_use():
            ready = None if self._superseded.is_set() else next(self._chunks, None)
        # Another thread may close the generator at any moment, which looks like its end.
        if ready is None and self._superseded.is_set():
            self.close()
            raise Reopen
        return ready

    def close(self) -> None:
        self._superseded.set()
        with suppress(ValueError):  # Another thread is inside, and will close it at its next call.
            self._chunks.close()


def iterate(node: Node) -> Iterator[Any]:
    """Epoch 0, with seed 0."""
    context = Context.of_epoch(0, 0, number_ops(node), Execution())
    return Elements(Delivery(partial(InlineFeed, node, context), None, ConsumerCounters()), None)


def element_at(node: Node, index: int) -> Any:
    if not node.indexed:
        raise TypeError("this dataset is a stream, and has no indices; use skip and take")
    count, index = limit_of(node.cardinality), arguments.integer("a dataset's index", index)
    if not (0 if node.cardinality == INFINITE else -count) <= index < count:
        raise IndexError(f"index {index} is out of range")
    return next(iterate(Take(inputs=(node,), start=index % count, stop=index % count + 1)))


def element_spec(node: Node) -> Any:
    """From the ops where they can tell, and else from the first element of the one that cannot."""
    spec = node.spec(element_spec)
    if spec is not None:
        return spec
    for element in iterate(Take(inputs=(node,), stop=1)):
        return spec_of(element)
    raise ValueError(f"cannot tell the element_spec of {printable(node.label)}: it has no elements")
