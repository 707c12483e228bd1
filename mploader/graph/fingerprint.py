"""What stands for a pipeline in its states. It must never change."""

from mploader.determinism.checkpoint import short_hash
from mploader.graph.node import Node, children, describe_parameters, parameters, walk

_OUTLINE_CHARACTERS = 400


def identify(root: Node) -> tuple[str, str]:
    """A hash of all that decides the pipeline's order, and an outline of it for people.

    Functions and names are left out: users may fix and rename them between runs.
    """
    hashes: dict[Node, str] = {}
    outline = []
    for node in walk(root):
        below = [hashes[child] for child in children(node)]
        if node.traits.affects_output:
            hashes[node] = short_hash([node.kind, parameters(node), below])
            outline.append(f"{node.kind}({describe_parameters(node)})")
        else:
            hashes[node] = below[0]
    text = " > ".join(outline)
    if len(text) > _OUTLINE_CHARACTERS:
        text = f"{text[: _OUTLINE_CHARACTERS // 2]} ... {text[-_OUTLINE_CHARACTERS // 2 :]}"
    return hashes[root], text
