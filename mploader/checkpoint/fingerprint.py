"""What stands for a pipeline and its data in a state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from mploader.checkpoint.envelope import Deferred, short_hash
from mploader.checkpoint.old.positions import INNER_TAG, inner_position
from mploader.checkpoint.outline import Op, described, outlined_nodes
from mploader.checkpoint.position_shapes import fits
from mploader.errors import CheckpointError
from mploader.graph.failure import preview
from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, children, early_children, parameters, walk
from mploader.graph.positions import Position, Positions


class ContentHash(Deferred, Protocol):
    """A sample of some data. It is taken only when a state is saved or loaded."""

    def difference(self, saved: Any) -> str | None:
        """How the data differs now from what `resolve` gave then.

        Within one run nothing has been saved, and `saved` is the content hash itself.
        """


class HasSchedule(Node):
    later: tuple[Any, ...] = ()
    """Its parameters from some point of the epoch on."""


class HasContentHash(Node):
    """A source whose data may change in ways that its parameters do not show."""

    def content_hash(self, brief: bool) -> ContentHash:
        """Equal for the same data. The `brief` kind travels with every chunk."""
        raise NotImplementedError


def _fingerprint(
    root: Node,
    matters: Callable[[Node], bool],
    below: Callable[[Node], Sequence[Node]],
    described: Callable[[Node], dict[str, Any]],
) -> str:
    """Functions and names are left out: users may fix and rename them between runs."""
    hashes: dict[Node, str] = {}
    for node in walk(root, below):
        inputs = [hashes[child] for child in below(node)]
        hashes[node] = (
            short_hash([node.kind, described(node), inputs]) if matters(node) else inputs[0]
        )
    return hashes[root]


def fingerprint_of(root: Node, described: Callable[[Node], dict[str, Any]] = parameters) -> str:
    """It leaves out what a resume may change: the later phases of schedules, and their datasets."""
    return _fingerprint(root, lambda node: node.traits.affects_output, early_children, described)


def _with_schedule(node: Node) -> dict[str, Any]:
    later = node.later if isinstance(node, HasSchedule) else ()
    return parameters(node) | ({"later": later} if later else {})


def _content_hashes(nodes: Sequence[Node], brief: bool) -> tuple[ContentHash, ...]:
    """Once for the same data, whether one node reads it or several."""
    return tuple(
        dict.fromkeys(
            node.content_hash(brief) for node in nodes if isinstance(node, HasContentHash)
        )
    )


def check_content_hashes(content_hashes: Sequence[ContentHash], saved: Any) -> None:
    if type(saved) is not list or len(saved) != len(content_hashes):
        raise CheckpointError("the state is from other data: its sources read other sets of files")
    for now, then in zip(content_hashes, saved, strict=True):
        if difference := now.difference(then):
            raise CheckpointError(f"the data has changed since the state was saved: {difference}")


def check_position(root: Node, position: Position) -> None:
    if not fits(position, root):
        raise CheckpointError(f"the saved position {preview(position)} is not one of this pipeline")


class PipelineIdentity:
    """`fingerprint` is a hash of all that decides a pipeline's order. It must never change."""

    def __init__(self, root: Node) -> None:
        self.fingerprint = fingerprint_of(root)
        self.content_hashes = _content_hashes(list(walk(root, early_children)), brief=False)
        self.ops = list(map(Op.of, outlined_nodes(root)))
        self.outline = described(self.ops)


class InnerIdentity(NamedTuple):
    """Guards a dataset that a user's function returned, which the pipeline's fingerprint cannot.

    A position in it is `["dataset", fingerprint, content_hashes, its own position]`.
    """

    fingerprint: str
    content_hashes: tuple[ContentHash, ...]

    @classmethod
    def of(cls, root: Node) -> InnerIdentity:
        fingerprint = _fingerprint(
            root, lambda node: not isinstance(node, Elementwise), children, _with_schedule
        )
        return cls(fingerprint[:8], _content_hashes(list(walk(root)), brief=True))

    def wrap(self, own: Positions, row: int, after: bool) -> Position:
        return [INNER_TAG, self.fingerprint, list(self.content_hashes), own(row, after)]

    def position_in(self, root: Node, saved: Position) -> Position:
        identity = [self.fingerprint, list(self.content_hashes)]
        _, fingerprint, content_hashes, own = inner_position(saved, identity)
        if fingerprint != self.fingerprint:
            now = PipelineIdentity(root).outline
            raise CheckpointError(f"its ops, or the sizes of its files, were not those of {now}")
        check_content_hashes(self.content_hashes, content_hashes)
        check_position(root, own)
        return own
