"""What an op is: an immutable description, and the ways in which it can give its elements."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from typing_extensions import Self, dataclass_transform

from mploader.graph.cursor import Cursor
from mploader.graph.depth import make_room
from mploader.graph.look_ahead import Started
from mploader.graph.positions import Position
from mploader.terminal import printable

if TYPE_CHECKING:
    from mploader.graph.context import Context, Request

INFINITE, UNKNOWN = -1, -2
MAX_LENGTH = (1 << 63) - 1

N = TypeVar("N", bound="Node")
SpecOf = Callable[["Node"], Any]


class Traits(NamedTuple):
    """What the engine must know of an op to plan it. The defaults suit most."""

    costly: bool = False
    """Its own work belongs in a worker. That is taken for granted if it has an `fn`."""
    random: bool = False
    batched: bool = False
    """It works on a chunk as a whole, so that large steps cost it little."""
    keeps_elements: bool = False
    """It only picks and orders its input's elements, so it has that input's spec."""
    keeps_length: bool = False
    affects_output: bool = True
    may_run_early: bool = True
    """An epoch may be started before the user asks for it."""
    runs_once: bool = False
    """To open it again would call the user's generator a second time, so it stays in its worker."""
    expands: bool = False
    """A kernel that makes many elements of one, and so has positions inside an input element."""
    unbounded: bool = False
    """What it makes of one element may be too much for one worker."""
    holds_blocks: bool = False
    """A kernel that keeps several blocks decoded until it has expanded an element."""
    granule: int = 1
    """A kernel's input may be cut only at multiples of this."""
    at_once: int = 1
    """It mostly waits, and can do so for this many elements together."""
    spread: int = 1
    """It divides each request between up to so many inputs, at a fixed cost for each."""
    helper: Node | None = None
    """A node that it runs, and that is not one of its inputs."""


class LaneSharder(Protocol):
    """What `Node.in_lanes` has to work with."""

    def share(self, node: Node, expanded_by: Node | None = None) -> Node:
        """A lane's share of an input. If an op expands its elements, each lane needs at least one."""

    def rows(self, node: Node) -> Node:
        """For a source that cannot be divided: each lane runs all of it, and keeps its own rows."""

    def packs(self, node: Node) -> bool:
        """Whether its elements go into rows of one length, so that lanes use equal sizes of them."""


class Call(NamedTuple):
    """The user's call that added an op. Of several ops from one call, only one has the `arguments`."""

    method: str
    arguments: str | None


class Identity:
    """Shared by a node and the copies that planning makes of it. No state or key depends on it."""

    call: Call | None = None


_as_dataclass = dataclass(frozen=True, eq=False, kw_only=True, repr=False)


@dataclass_transform(
    frozen_default=True, eq_default=False, kw_only_default=True, field_specifiers=(field,)
)
class _Fields:
    """Makes each subclass a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        _as_dataclass(cls)


class Node(_Fields):
    """An op applied to its inputs. Its annotated attributes are its keyword arguments.

    An op derives from `Indexed`, `Stream` or `Kernel`, according to how it gives its elements.
    """

    kind: ClassVar[str]
    shown: ClassVar[tuple[str, ...]] = ()
    """The attributes that decide the output, apart from functions: they enter stored states."""

    runs_in_lanes: ClassVar[bool] = False
    """Whether each lane may run a copy of it on that lane's share of its inputs."""
    lanes_advice: ClassVar[str] = "save its elements first, and load those"
    """What to do instead, if not."""
    one_to_one: ClassVar[bool] = False
    """Element i is made of element i of each input, so a rank can pick its share below it."""
    only_counts: ClassVar[bool] = False
    """It does not look at elements, so the maps below it can wait until a rank has picked its share."""
    replays: ClassVar[bool] = False
    """A resume reads part of its input again, which it must check; see `checkpoint/replay/`."""

    inputs: tuple[Node, ...] = ()
    fn: Any = None
    """The user's code that it runs."""
    name: str | None = None
    part_of: str | None = None
    """For a later step of a method that makes several: the `name` that the user gave to that."""
    identity: Identity = field(default_factory=Identity)
    place: int | None = None
    """The one that it had before a resume added or removed other random ops."""

    @property
    def origins_from(self) -> Node | None:
        """The node whose origins its elements have, if there is just one."""
        return self.inputs[0] if len(self.inputs) == 1 else None

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @property
    def early_inputs(self) -> tuple[Node, ...]:
        """The first ones. Any others are not read at first, and may be added or changed at a resume."""
        return self.inputs

    @property
    def traits(self) -> Traits:
        return Traits()

    @cached_property
    def cardinality(self) -> int:
        return self.input.cardinality if self.traits.keeps_length else UNKNOWN

    def spec(self, of: SpecOf) -> Any:
        """The element spec, given a way to find those of the inputs; None if it cannot be told."""
        return of(self.input) if self.traits.keeps_elements else None

    def check(self) -> None:
        """Raises if the inputs are already known not to fit. Called when the op is built."""

    @cached_property
    def indexed(self) -> bool:
        return isinstance(self, Indexed) and all(node.indexed for node in self.inputs)

    def indices(self, start: int = 0) -> range:
        """Those that a cursor over an indexed node has left at position `start`."""
        return range(start, limit_of(self.cardinality))

    @cached_property
    def gives_batches(self) -> bool:
        """Whether each of its elements stands for several of a source's."""
        return not self.traits.expands and any(node.gives_batches for node in self.inputs)

    @cached_property
    def _depth(self) -> int:
        return 1 + max((node._depth for node in self.inputs), default=0)

    @cached_property
    def has_lanes(self) -> bool:
        return any(node.has_lanes for node in self.inputs)

    @cached_property
    def _at_once(self) -> int:
        below = max((node._at_once for node in self.inputs if node.indexed), default=1)
        return max(self.traits.at_once, -(-below // self.traits.granule))

    @cached_property
    def spread(self) -> int:
        """Between how many indexed inputs the work of one step may be divided, here or below."""
        below = max((node.spread for node in self.inputs if node.indexed), default=1)
        return self.traits.spread - 1 + below

    @cached_property
    def label(self) -> str:
        """What errors and profiles call the op."""
        if self.part_of is not None:
            return f"{self.part_of} ({self.name or self.kind})"
        if self.name is not None or self.fn is None:
            return self.kind if self.name is None else self.name
        function = getattr(self.fn, "func", self.fn)
        return f"{self.kind}({getattr(function, '__name__', type(function).__name__)})"

    def title_of_input(self, number: int) -> str:
        return f"input {number}"

    def in_lanes(self, lanes: LaneSharder) -> Node:
        """This stream as each lane runs it. An op overrides this if `runs_in_lanes` does not say all."""
        if not self.runs_in_lanes:
            raise ValueError(
                f"{printable(self.label)} on a stream would apply to each lane by itself; "
                f"{self.lanes_advice}"
            )
        return with_inputs(self, map(lanes.share, self.inputs))

    @property
    def draws_order(self) -> bool:
        """Whether a seed decides which elements it gives, or in which order."""
        return self.traits.random

    @property
    def reshuffles(self) -> bool:
        """Whether it draws that order anew in each epoch."""
        return self.draws_order

    @cached_property
    def reshuffled_by(self) -> str | None:
        """The name of the first op that gives its elements another order in each epoch."""
        names = (node.reshuffled_by for node in self.inputs)
        return next((n for n in names if n is not None), self.label if self.reshuffles else None)

    @cached_property
    def end_is_reshuffled(self) -> bool:
        """Whether other elements come last in each epoch, so that dropping those loses none for good.

        To reshuffle within windows, as `batch_by_size` does, is not enough.
        """
        return any(node.end_is_reshuffled for node in self.inputs)

    @property
    def never_ends(self) -> bool:
        """If it has elements at all. A filter hides this from its cardinality."""
        if self.indexed or self.cardinality == INFINITE:
            return self.cardinality == INFINITE
        return all(node.never_ends for node in self.inputs)

    def counts_needed(self, most: int | None) -> list[int | None] | None:
        """How far each input must be counted, for it to be counted up to `most`. None is to the end.

        There is no list if to count its inputs would not tell its length.
        """
        if self.traits.keeps_length:
            return [most for _ in self.inputs]
        return [None for _ in self.inputs] if isinstance(self, Indexed) else None

    def rebuilt(self, inputs: tuple[Node, ...]) -> Node:
        """What its method would make of these inputs, which may be indexed where its own are not."""
        return with_inputs(self, inputs)


class Indexed(Node):
    """Makes any element on demand, if its inputs can. Its position is then an index."""

    def get(self, request: Request, context: Context) -> Started:
        """The elements at some indices, which are in range and may repeat.

        It asks its inputs with `context.start`, and passes any work on their answers to `then`.
        """
        raise NotImplementedError


class Stream(Node):
    """Makes its elements in order. An op that is `Indexed` too does so only where it must."""

    def stream(self, context: Context, position: Position) -> Cursor:
        """The elements from `position` on."""
        raise NotImplementedError

    def position_shape(self, position: Position) -> Any:
        """The shape that a saved `position` must have; see `checkpoint/position_shapes.py`."""
        return self.input


class IndexedSource(Indexed):
    """Has `count` elements, and no inputs."""

    count: int

    @cached_property
    def cardinality(self) -> int:
        return self.count


class HasSchema(Node):
    """A source that knows its fields' types, though a value may be null and so have no one spec."""

    @property
    def schema(self) -> Any:
        raise NotImplementedError


class Pipeline:
    """What ops need to know of a Dataset."""

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise TypeError("make a Dataset with Dataset.from_source, Dataset.range or the like")
        if not (node.name is None or isinstance(node.name, str)):
            raise TypeError(f"name must be a str, not {node.name!r}")
        make_room(node._depth)
        node.check()
        self._node = node

    def _then(self, op: type[Node], name: str | None, **parameters: Any) -> Self:
        return type(self)(op(inputs=(self._node,), name=name, **parameters))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        make_room(self._node._depth)


def children(node: Node) -> tuple[Node, ...]:
    helper = node.traits.helper
    return node.inputs if helper is None else (*node.inputs, helper)


def early_children(node: Node) -> tuple[Node, ...]:
    return node.early_inputs + children(node)[len(node.inputs) :]


def walk(root: Node, below: Callable[[Node], Iterable[Node]] = children) -> Iterator[Node]:
    """Every node of the pipeline once, inputs first. Seeds depend on this order."""
    seen, path = {root}, [(root, iter(below(root)))]
    while path:
        child = next((child for child in path[-1][1] if child not in seen), None)
        if child is None:
            yield path.pop()[0]
        else:
            seen.add(child)
            path.append((child, iter(below(child))))


def with_inputs(node: N, inputs: Iterable[Node]) -> N:
    """The same op on other inputs."""
    inputs = tuple(inputs)
    return node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)


def parameters(node: Node) -> dict[str, Any]:
    return {name: getattr(node, name) for name in node.shown}


def written_parameters(node: Node) -> dict[str, str]:
    """Those that are set, as text."""
    return {k: f"{v}" for k, v in parameters(node).items() if v is not None and v is not False}


def is_endless(node: Node) -> bool:
    """Spares a scan of files where nothing could make it so."""
    counts = (vars(each).get("count") for each in walk(node))
    return INFINITE in counts and node.cardinality == INFINITE


def rows_at_once(node: Node) -> int:
    """How many of its elements must be asked for together, for the waits behind them to overlap."""
    return node._at_once


def is_costly(node: Node) -> bool:
    return node.fn is not None or node.traits.costly


def known_spec(node: Node) -> Any:
    """The node's element spec if it can be told without running anything, else None."""
    return node.spec(known_spec)


def schema_of(node: Node) -> Any:
    """As `known_spec`, but for values that are not null."""
    return node.schema if isinstance(node, HasSchema) else node.spec(schema_of)


def limit_of(cardinality: int) -> int:
    """An index that no element of an indexed node reaches."""
    return MAX_LENGTH if cardinality == INFINITE else cardinality
