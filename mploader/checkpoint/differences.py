"""Saying how a pipeline differs from the one that saved a state."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple

from mploader.checkpoint.outline import Op, outlined_nodes
from mploader.graph.node import Node, children, walk
from mploader.io.files import count_and_bytes
from mploader.ops.mix.by_size import SizeShares
from mploader.ops.mix.mixture import Mix
from mploader.ops.mix.weights import Weights
from mploader.ops.zip import Zip
from mploader.terminal import printable

_MOST_NAMED = 3


class Change(NamedTuple):
    subject: str
    """The op, and where it stands."""
    text: str
    """What has become of it."""
    node: Node | None
    """None if the op is gone."""
    of_files: bool = False


def changes_from(saved: Sequence[Op], root: Node) -> list[Change]:
    """In the order of the ops. There are none if the same ops are joined in another way."""
    nodes, places = outlined_nodes(root), _places(root)
    now, changes = list(map(Op.of, nodes)), []
    latest = nodes[0]
    for old, new in _paired(saved, now):
        if new is None:
            assert old is not None
            where = ", ".join(filter(None, [f"after {latest.label}", places[latest]]))
            subject = f"op {old + 1} ({where})" if old else "op 1"
            was = saved[old].for_people or "there"
            changes.append(Change(subject, f"was {was}, and is gone", None))
            continue
        latest = nodes[new]
        if old is None or saved[old].for_people != now[new].for_people:
            node, then = nodes[new], None if old is None else saved[old]
            if (of_weights := _of_weights(node, then, now[new])) is not None:
                mix = places[node].removeprefix("in the choices ")
                changes.append(Change(f"the weights {mix}", of_weights, node))
                continue
            label = "" if node.label == node.kind else node.label
            where = ", ".join(filter(None, [label, places[node]]))
            subject = f"op {new + 1} ({where})" if where else f"op {new + 1}"
            of_files = _of_files(then, now[new])
            text = f"{node.kind} {of_files}" if of_files else _of_op(then, now[new])
            changes.append(Change(subject, text, node, of_files is not None))
    return [change for change in changes if not _only_counts(change.node)] or changes


def summary(changes: Sequence[Change]) -> str:
    """The first few. Ops that have changed alike, as in the inputs of a mixture, are named once."""
    counts, texts = Counter(change.text for change in changes), dict[str, str]()
    for subject, text, *_ in changes:
        others = f" (the same holds for {counts[text] - 1:,} more)" * (counts[text] > 1)
        texts.setdefault(text, f"{subject} {text}{others}")
    more = sum(counts[text] for text in list(texts)[_MOST_NAMED:])
    named = [*list(texts.values())[:_MOST_NAMED], *[f"and {more:,} more changed"] * (more > 0)]
    return printable("; ".join(named))


def _paired(saved: Sequence[Op], now: Sequence[Op]) -> Iterator[tuple[int | None, int | None]]:
    """The index of each op then and now. Where no op has come or gone, they pair up in order."""
    if len(saved) == len(now) and all(
        a.kind in ("", b.kind) for a, b in zip(saved, now, strict=True)
    ):
        yield from ((index, index) for index in range(len(now)))
        return
    for _, *bounds in _alignment([op.text for op in saved], [op.text for op in now]):
        old, new = range(*bounds[:2]), range(*bounds[2:])
        for _, a, b, c, d in _alignment([saved[i].kind for i in old], [now[i].kind for i in new]):
            yield from zip_longest(old[a:b], new[c:d])


def _alignment(old: list[str], new: list[str]) -> Sequence[tuple[str, int, int, int, int]]:
    """The common ends come first, or one of many like inputs would be matched with another."""
    most = min(len(old), len(new))
    start = next((i for i in range(most) if old[i] != new[i]), most)
    end = next((i for i in range(most - start) if old[~i] != new[~i]), most - start)
    a, b = len(old) - end, len(new) - end
    matcher = SequenceMatcher(None, old[start:a], new[start:b], autojunk=False)
    middle = [
        (tag, i + start, j + start, k + start, m + start)
        for tag, i, j, k, m in matcher.get_opcodes()
    ]
    return [("equal", 0, start, 0, start), *middle, ("equal", a, len(old), b, len(new))]


def _of_op(then: Op | None, now: Op) -> str:
    if then is None:
        return f"is new: {now.for_people}"
    if not then.text:
        return f"is now {now.for_people}, which it was not"
    return f"was {then.for_people}, and is now {now.for_people}"


def _of_weights(node: Node, then: Op | None, now: Op) -> str | None:
    """None unless a mixture starts with other weights, or they are shares of something else."""
    if not (isinstance(node, Weights) and then and "weights" in then.parameters):
        return None
    if then.kind != now.kind:
        shares = ["shares of the elements", "shares of what size_func measures"]
        was, has = shares if isinstance(node, SizeShares) else reversed(shares)
        return f"were {was}, and are now {has}"
    was, has = (f"[{op.parameters['weights'].strip('(,)')}]" for op in (then, now))
    return None if was == has else f"were {was} at the start, and are now {has}"


def _of_files(then: Op | None, now: Op) -> str | None:
    old, new = (op and op.parameters.get("files") for op in (then, now))
    if not (then and then.kind == now.kind and old and new and old != new):
        return None
    if (was := count_and_bytes(old)) == (has := count_and_bytes(new)):
        return f"has {has} as before, but in another order, or with other sizes for each"
    return f"had {was}, and now has {has}"


def _only_counts(node: Node | None) -> bool:
    """Sources and lanes stand on named ranges that users never wrote, and that follow other changes."""
    return node is not None and node.kind == "range" and node.name is not None


def _places(root: Node) -> dict[Node, str]:
    """For each node, the inputs of mixtures and the like that it is in, innermost first."""
    places = {root: ""}
    for node in reversed(list(walk(root))):
        for number, child in enumerate(children(node)):
            title = _title(node, number)
            own = title and f"in {title} of {node.label}"
            places.setdefault(child, ", ".join(filter(None, [own, places[node]])))
    return places


def _title(node: Node, number: int) -> str:
    """What users call an input, if they gave the op several."""
    if isinstance(node, Mix):
        number -= len(node.inputs) - len(node.datasets)
        return f"dataset {number}" if number >= 0 else "the choices"
    is_joining = node.kind == "concatenate" or (isinstance(node, Zip) and not node.is_enumerate)
    return f"dataset {number}" if is_joining else ""
