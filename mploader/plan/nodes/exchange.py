"""The node that stands in a plan wherever work goes to workers."""

from functools import cached_property

from mploader.graph import Context, Position
from mploader.graph.cursor import Cursor
from mploader.graph.kernel import Kernel
from mploader.graph.node import Identity, Node, Stream, rows_at_once, walk
from mploader.ops.threaded import Threaded

EXCHANGES = Identity()
"""Statistics count all exchanges as one op."""


_STEPS_A_SPLIT = 4
_CHUNKS_A_SPLIT, _CHUNKS_OF_BLOCKS = 2, 4
_LONG_TURN_SECONDS = 0.05


class Exchange(Stream):
    """Runs `kernels` in workers, on ranges of an indexed `base` or else on chunks of its input."""

    kind = "exchange"

    identity: Identity = EXCHANGES
    kernels: tuple[Kernel, ...]
    base: Node | None = None
    undivided: bool = False
    """Whether all of its input must go into one split."""

    @property
    def origins_from(self) -> Node | None:
        return self.kernels[-1] if self.kernels else self.base

    @cached_property
    def stride(self) -> int:
        """Splits start at multiples of this."""
        if self.base is not None:
            return self.base.indices().step
        return max(kernel.traits.granule for kernel in self.kernels)

    @cached_property
    def least_rows(self) -> int:
        """Of a split, in strides: enough for waits to overlap, where the work is waiting."""
        nodes = [
            *filter(None, [self.base]),
            *self.kernels[: next((n for n, e in enumerate(self.expands, 1) if e), None)],
        ]
        wanted = max(map(rows_at_once, nodes))
        return (
            1 if wanted == 1 else -(-_STEPS_A_SPLIT * wanted // (1 if self.base else self.stride))
        )

    @cached_property
    def spread(self) -> int:
        return max(node.spread for node in (*filter(None, [self.base]), *self.kernels))

    @cached_property
    def _work(self) -> list[Node]:
        return [*self.kernels, *(walk(self.base) if self.base else ())]

    @cached_property
    def has_threads(self) -> bool:
        return any(isinstance(node, Threaded) for node in self._work)

    @cached_property
    def _reads_blocks(self) -> bool:
        return any(kernel.traits.costly and kernel.traits.expands for kernel in self.kernels)

    @property
    def chunks_a_split(self) -> int:
        """Blocks cannot be cut, and a split should have room for two row groups."""
        return _CHUNKS_OF_BLOCKS if self._reads_blocks else _CHUNKS_A_SPLIT

    @cached_property
    def least_turn_seconds(self) -> float:
        """The usual turn has time for only one block, or for less than one batched step."""
        is_coarse = self._reads_blocks or any(node.traits.batched for node in self._work)
        return _LONG_TURN_SECONDS if is_coarse and not self.undivided else 0.0

    def next_cut(self, index: int) -> int:
        """The first index from `index` on at which a split may end."""
        return self.kernels[0].next_cut(index) if self.kernels and self.base else index

    @cached_property
    def expands(self) -> list[bool]:
        return [kernel.traits.expands for kernel in self.kernels]

    def stream(self, context: Context, position: Position) -> Cursor:
        assert context.execution.workers is not None
        return context.execution.workers.open(self, context, position)
