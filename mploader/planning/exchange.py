"""The node that stands in a plan wherever work goes to workers."""

from functools import cached_property

from mploader.graph import Context, Position
from mploader.graph.cursor import Cursor
from mploader.graph.kernel import Kernel
from mploader.graph.node import Identity, Node, Stream, indices_of

EXCHANGES = Identity()
"""Statistics count all exchanges as one op."""


class Exchange(Stream):
    """Runs `kernels` in workers, on ranges of an indexed `base` or else on chunks of its input."""

    kind = "exchange"

    identity: Identity = EXCHANGES
    kernels: tuple[Kernel, ...]
    base: Node | None = None
    fallback: Node | None = None
    """The same stream with a cut after the `flat_map`, for when that expands too far."""
    undivided: bool = False
    """Whether all of its input must go into one split."""

    @cached_property
    def stride(self) -> int:
        """Splits start at multiples of this."""
        if self.base is not None:
            return indices_of(self.base).step
        return max(kernel.traits.granule for kernel in self.kernels)

    @cached_property
    def expands(self) -> list[bool]:
        return [kernel.traits.expands for kernel in self.kernels]

    def stream(self, context: Context, position: Position) -> Cursor:
        assert context.execution.workers is not None
        return context.execution.workers.open(self, context, position)
