"""What each op's elements are: samples, batches, packed rows and so on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from mploader.functions.expansion import Expansion
from mploader.graph.kernel import Delegating
from mploader.graph.node import Identity, Node, children, walk
from mploader.ops.batch import Batch
from mploader.ops.mix.mixture import Mix
from mploader.ops.rebatch import CyclingBatch
from mploader.ops.sequences.bucket import Bucket
from mploader.ops.sequences.by_key import KeyGroups
from mploader.ops.sequences.by_size import BatchBySize
from mploader.ops.sequences.pack import Packing
from mploader.ops.shuffle.blocks import ShuffleBlocks
from mploader.ops.unbatch import Unbatch
from mploader.ops.window import Window
from mploader.ops.zip import Zip
from mploader.plan.nodes.lanes import LaneShare, WholeLane
from mploader.plan.nodes.remainder import Fillers
from mploader.sources.memory.from_generator import FromGenerator
from mploader.sources.records.blocks import BlockReader

ELEMENT, SAMPLE, BATCH = "element", "sample", "batch"
_MADE_OF_SAMPLES: list[tuple[type | tuple[type, ...], str]] = [
    ((Batch, CyclingBatch, Bucket, BatchBySize), BATCH),
    (Packing, "packed row"),
    (Window, "window"),
    (KeyGroups, "group"),
]


def plural(unit: str) -> str:
    return "batches" if unit == BATCH else f"{unit}s"


def counted(count: int, unit: str) -> str:
    return f"{count:,} {unit if count == 1 else plural(unit)}"


def one(unit: str) -> str:
    return f"an {unit}" if unit == ELEMENT else f"a {unit}"


def common(units: Collection[str]) -> str:
    return next(iter(units)) if len(set(units)) == 1 else ELEMENT


@dataclass(eq=False)
class _Unit:
    """A source or a `flat_map` may give anything, so only a later op shows what its elements are."""

    name: str = ELEMENT
    inside: "_Unit | None" = None
    """What `unbatch` would give."""
    same_as: list["_Unit"] = field(default_factory=list)

    def learn(self, name: str) -> None:
        if self.name == ELEMENT:
            self.name = name
            for unit in self.same_as:
                unit.learn(name)


class Flow:
    """The ops of a pipeline in the order of `Stats.ops`, and the elements that pass between them."""

    def __init__(self, root: Node) -> None:
        first: dict[Identity, Node] = {}
        for node in walk(root):
            first.setdefault(node.identity, node)
        self.ops = list(first.values())
        self._numbers = {identity: number for number, identity in enumerate(first)}
        feeders = {node.identity: _feeders(node) for node in self.ops}
        for node in self.ops:
            if isinstance(node, Delegating) and not isinstance(node.kernel, WholeLane):
                feeders[node.kernel.identity] = node.inputs
        self.feeders = [self._numbered(feeders[node.identity]) for node in self.ops]
        """For each op, the numbers of those whose elements it takes."""
        units: list[_Unit] = []
        for node, numbers in zip(self.ops, self.feeders, strict=True):
            units.append(_given_by(node, [units[number] for number in numbers]))
        self.gives = [unit.name for unit in units]
        self.takes = [common([self.gives[n] for n in numbers]) for numbers in self.feeders]

    def _numbered(self, nodes: Sequence[Node]) -> list[int]:
        return list(dict.fromkeys(self._numbers[node.identity] for node in nodes))

    def last_of(self, numbers: Collection[int]) -> list[int]:
        """Those of some ops whose elements pass through none of the others."""
        below: set[int] = set()
        for number in reversed(range(len(self.ops))):
            if number in numbers or number in below:
                below.update(self.feeders[number], self._numbered(children(self.ops[number])))
        return [number for number in numbers if number not in below]


def _feeders(node: Node) -> Sequence[Node]:
    """Without the inputs that only count or choose."""
    if isinstance(node, (Delegating, WholeLane, ShuffleBlocks)):
        return children(node)[-1:]
    if isinstance(node, Mix):
        return node.datasets
    if isinstance(node, (LaneShare, FromGenerator)) or (
        isinstance(node, Zip) and node.is_enumerate
    ):
        return node.inputs[1:]
    return node.inputs[:1] if isinstance(node, Fillers) else node.inputs


def _given_by(node: Node, inputs: list[_Unit]) -> _Unit:
    if not inputs:
        return _Unit()
    taken = inputs[0]
    if len(inputs) > 1:
        is_alike = len({unit.name for unit in inputs}) == 1
        return _Unit(taken.name, taken.inside, inputs) if is_alike else _Unit()
    for kind, name in _MADE_OF_SAMPLES:
        if isinstance(node, kind):
            taken.learn(SAMPLE)
            return _Unit(name, taken if name == BATCH else None)
    if node.kind == "pack pieces":
        taken.learn(SAMPLE)
        return _Unit("piece")
    if isinstance(node, Unbatch):
        return taken.inside or _Unit()
    if isinstance(node, BlockReader):
        taken.learn("block")
        return _Unit()
    if isinstance(node, Expansion):
        return _Unit(BATCH if node.gives_batches else ELEMENT)
    if node.gives_batches and not any(each.gives_batches for each in node.inputs):
        taken.learn(BATCH)  # The drop-in's sampler draws the indices of a whole batch.
    return taken
