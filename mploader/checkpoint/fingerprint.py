"""What stands for a pipeline and its data in a state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from mploader.checkpoint.envelope import Deferred, short_hash
from mploader.checkpoint.old.positions import INNER_TAG, inner_position
from mploader.checkpoint.outline import Op, described, outlined_nodes
from mploader.checkpoint.position_shapes import anything, fits
from mploader.errors import CheckpointError
from mploader.graph.failure import preview
from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, children, early_children, parameters, walk
from mploader.graph.positions import Position, Positions


class ContentHash(Deferred, Protocol):
    """A hash of a sample of some data."""

    def difference(self, saved: Any) -> str | None:
        """How the data differs now from what `resolve` gave then.

        Within one run nothing has been saved, and `saved` is the content hash itself.
        """


class HasSchedule(Node):
    later: tuple[Any, ...] = ()
    """Its parameters from some point of the epoch on."""


class ValueHash(str):
    """Implements `ContentHash`, for what is hashed at once. An empty one matches any.

    States before format 3 have none of these.
    """

    _change: str

    @classmethod
    def of(cls, digest: str, change: str) -> ValueHash:
        """`change` says what another digest means."""
        made = cls(digest)
        made._change = change
        return made

    def resolve(self) -> str:
        return str(self)

    def difference(self, saved: Any) -> str | None:
        # A run must not stop because a function that makes an inner dataset does not repeat itself.
        is_unchecked = isinstance(saved, ValueHash) or "" in (self, saved)
        return None if is_unchecked or saved == self else self._change


class HasContentHash(Node):
    """A source whose data may change in ways that its parameters do not show."""

    def content_hashes(self, brief: bool) -> list[ContentHash]:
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


def _content_hashes(nodes: Iterable[Node], brief: bool) -> tuple[ContentHash, ...]:
    """Once for the same data, whether one node reads it or several."""
    sources = (node for node in nodes if isinstance(node, HasContentHash))
    return tuple(dict.fromkeys(each for node in sources for each in node.content_hashes(brief)))


def content_hashes_of(root: Node) -> tuple[ContentHash, ...]:
    """Data in memory is hashed by this call, and files only when a state is saved or loaded."""
    return _content_hashes(walk(root, early_children), brief=False)


def with_files_of(root: Node, known: Sequence[ContentHash]) -> tuple[ContentHash, ...]:
    """Other rules may list other files. The hashes of values stay as they were taken."""
    values = (each for each in known if isinstance(each, ValueHash))
    return tuple(
        next(values, each) if isinstance(each, ValueHash) else each
        for each in content_hashes_of(root)
    )


def check_content_hashes(content_hashes: Sequence[ContentHash], saved: Any) -> None:
    if type(saved) is list and not any(isinstance(then, str) for then in saved):
        content_hashes = [now for now in content_hashes if not isinstance(now, ValueHash)]
    if type(saved) is not list or len(saved) != len(content_hashes):
        raise CheckpointError("the state is from other data: its sources had other files or lists")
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
        return cls(fingerprint[:8], _content_hashes(walk(root), brief=True))

    def wrap(self, own: Positions, row: int, after: bool) -> Position:
        return [INNER_TAG, self.fingerprint, list(self.content_hashes), own(row, after)]

    def position_in(self, root: Node, saved: Position) -> Position:
        identity = [self.fingerprint, list(self.content_hashes)]
        _, fingerprint, content_hashes, own = inner_position(saved, identity)
        if fingerprint != self.fingerprint:
            if fits(content_hashes, [anything] * len(self.content_hashes)):
                # If this raises, it names the cause.
                check_content_hashes(self.content_hashes, content_hashes)
            now = PipelineIdentity(root).outline
            raise CheckpointError(f"its ops, or their lengths, were not those of {now}")
        check_content_hashes(self.content_hashes, content_hashes)
        check_position(root, own)
        return own
