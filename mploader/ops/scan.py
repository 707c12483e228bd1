"""`scan`."""

from functools import partial
from typing import Any, NamedTuple

from mploader.checkpoint.position_shapes import COUNT, optional
from mploader.checkpoint.replay.checks import Mark, Span, Trail
from mploader.checkpoint.replay.record import CARRY, Loss
from mploader.checkpoint.scan_state import StateCodec
from mploader.data.elements.copying import own
from mploader.errors import ElementTypeError
from mploader.functions.awaiting import UNAWAITED, awaited
from mploader.functions.calls import Function
from mploader.functions.seeded_calls import Calls
from mploader.graph import Chunk, Chunks, Context, Position, Reader, positions
from mploader.graph.failure import preview
from mploader.graph.kernel import Delegating, Kernel, Transformed, in_steps
from mploader.graph.node import Traits
from mploader.graph.positions import LazyPosition


class ScanSteps(Kernel):
    """Runs the function over one chunk. Its inner position is `[carry]`, as of a chunk's end."""

    kind = "scan"
    traits = Traits(expands=True)

    def transform(self, reader: Reader, context: Context, inner: Position) -> Transformed:
        steps = _Steps(self, context, inner[0])
        return in_steps(self, reader, context, steps.over)


class _Steps(Calls):
    def __init__(self, node: ScanSteps, context: Context, carry: Any) -> None:
        super().__init__(node, context, self._step, unpack=False)
        self._carry, self._kept = own(carry), carry
        self._is_kept = True

    def over(self, chunk: Chunk) -> Chunk:
        chunk = self.on(chunk).results
        self._kept, self._is_kept = own(self._carry), True
        return chunk.at(positions.listed(chunk.positions, positions.fixed([self._kept])))

    def function_for(self, chunk: Chunk, is_repeat: bool) -> Function:
        if is_repeat:
            self._carry = own(self._kept)
        elif not self._is_kept:
            self._kept = own(self._carry)
        self._is_kept = False
        return self.fn

    def _step(self, element: Any) -> Any:
        result = self.node.fn(self._carry, element)
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            awaited(result)
            raise ElementTypeError(f"scan_func must return (state, output), not {preview(result)}")
        if type(result[0]) in UNAWAITED:
            awaited(result[0])
        self._carry = result[0]
        return own(result[1])  # It is often the state itself, which may be changed in place.


class Scan(Delegating):
    """Its position is `[input position, carry there, elements before that, elements since]`.

    If the carry cannot be saved, it counts from the position at which the op was opened.
    """

    kind = "scan order"
    split_is = "one chunk at a time, with the state"
    runs_in_lanes = replays = True

    initial: Any

    @property
    def traits(self) -> Traits:
        return Traits(keeps_length=True, helper=self.kernel)

    def position_shape(self, position: Position) -> Any:
        return [self.input, optional(StateCodec(self.initial).can_decode), COUNT, COUNT]

    def stream(self, context: Context, position: Position) -> Chunks:
        trail = Trail(self.kernel.label, position)
        return trail.guarding(self._scanned(context, trail))

    def _scanned(self, context: Context, trail: Trail) -> Chunks:
        codec = StateCodec(self.initial)
        start, saved, count, skip = trail.own or (None, None, 0, 0)
        carry = self.initial if saved is None else codec.decode(saved)
        opening = _Opening(start, saved, count, trail.start)
        with context.read(self.input, start) as reader:
            mark = reader.position
            while chunk := (yield from reader.read()):
                done, span = 0, trail.add(chunk)
                with self.delegate(chunk, context, [carry]) as steps:
                    while part := (yield from steps.read()):
                        state = partial(_position, codec, opening, span, done, mark, carry)
                        dropped = min(skip, len(part))
                        yield part.at(positions.stepped(state)).after_replay(dropped)
                        done, skip = done + len(part), skip - dropped
                        if (end := steps.position()) is None or end[1] is None:
                            return  # A worker has failed for good, and the carry is lost.
                        mark, (carry,) = partial(chunk.positions, done - 1, True), end[1]


class _Opening(NamedTuple):
    position: Position
    carry: Any
    """As it was saved."""
    elements: int
    mark: Mark


def _position(
    codec: StateCodec,
    opening: _Opening,
    span: Span,
    done: int,
    mark: LazyPosition,
    carry: Any,
    rows: int,
) -> Position:
    """`mark` and `carry` are as of row `done` of the span."""
    since = span.start.elements + done
    if (saved := codec.encode(carry)) is None:
        own, anchor = [*opening[:3], since + rows], opening.mark
    else:
        own, anchor = [mark(), saved, opening.elements + since, rows], span.mark(done)
    return span.replay(CARRY, own, anchor, done + rows, Loss(carries=1), None, 0, 0)
