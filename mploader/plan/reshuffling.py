"""Whether a pipeline's order is new in each epoch, which decides what may be picked or dropped by place."""

from mploader.graph.node import INFINITE, Node, walk
from mploader.ops.concatenate import Concatenate
from mploader.ops.mix.choices import WeightedChoices
from mploader.ops.mix.mixture import FiniteMix, StreamMix
from mploader.ops.sequences.by_size import BatchBySize
from mploader.ops.shuffle.full import Reordering
from mploader.ops.slice import Slice
from mploader.ops.take_while import TakeWhile
from mploader.ops.weighted_sample import WeightedSample
from mploader.ops.zip import Zip
from mploader.store.memory_cache import Caching
from mploader.terminal import printable


def draws_an_order(node: Node) -> bool:
    return isinstance(node, (Reordering, WeightedSample, WeightedChoices, BatchBySize))


def _reshuffles(node: Node) -> bool:
    if isinstance(node, Reordering):
        return node.reshuffle
    return isinstance(node, (WeightedSample, WeightedChoices))


def _uncached_inputs(node: Node) -> tuple[Node, ...]:
    """What comes before a cache stays at its first epoch."""
    return () if isinstance(node, Caching) else node.inputs


def check_skip(root: Node) -> None:
    """Raises if a `skip` after `root` would leave out other elements in each epoch."""
    nodes = walk(root, _uncached_inputs)
    cause = next((n for n in nodes if _reshuffles(n) or isinstance(n, BatchBySize)), None)
    if cause is None or never_ends(root):
        return
    label = "sample_from_datasets" if isinstance(cause, WeightedChoices) else cause.label
    raise ValueError(
        f"skip follows {printable(label)}, which reshuffles in each epoch, so it would leave out other "
        "elements each time. For training and validation sets that do not overlap, use split() before "
        "any shuffle. To pass over steps once, as at a resume, use Loader.skip(steps). If other "
        "elements in each epoch are what you mean, pass skip(..., allow_reshuffled=True)."
    )


def end_is_reshuffled(root: Node) -> bool:
    """Whether other elements come last in each epoch, so that dropping those loses none for good.

    `batch_by_size` does not count: it only reorders the batches of one window.
    """
    found: dict[Node, bool] = {}
    for node in walk(root, _uncached_inputs):
        inputs = _uncached_inputs(node)
        if isinstance(node, Concatenate):
            found[node] = found[inputs[-1]]
        else:
            found[node] = _reshuffles(node) or any(found[each] for each in inputs)
        if isinstance(node, Zip) and found[node]:
            found[node] = all(found[each] or never_ends(each) for each in inputs)
    return found[root]


def never_ends(node: Node) -> bool:
    """Whether it goes on for ever, if it has elements at all, which a filter hides from its cardinality."""
    if isinstance(node, TakeWhile) or (isinstance(node, Slice) and node.stop is not None):
        return False
    if node.indexed or node.cardinality == INFINITE or isinstance(node, FiniteMix):
        return node.cardinality == INFINITE
    if isinstance(node, StreamMix):
        if not isinstance(node.input, WeightedChoices):
            return False
        if node.stop_on_empty:
            return all(map(never_ends, node.inputs[1:]))
        last = zip(node.inputs[1:], node.input.phases[-1].weights, strict=True)
        return any(never_ends(dataset) for dataset, weight in last if weight)
    return (any if isinstance(node, Concatenate) else all)(map(never_ends, node.inputs))
