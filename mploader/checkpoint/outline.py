"""A state's list of ops, which tells how another pipeline differs from the one that saved it.

It is saved as JSON: `[kind, {parameter: value}]` for each op, inputs first. It has no names, since
those may differ between ranks. A long one is compressed, and a mixture's like inputs then cost little.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from mploader.checkpoint.envelope import as_json
from mploader.checkpoint.position_shapes import fits, list_of
from mploader.errors import CheckpointError
from mploader.graph.node import Node, early_children, walk, written_parameters

_MOST_PLAIN = 500
_MOST_EXPANDED = 1 << 26
_COMPRESSED = "zlib:"
_MOST_SHOWN = 400
_PADDINGS = re.compile(
    r", padding(?P<several>s=\()?=?\w+"
    r"\(shapes=(?P<shapes>.*?), values=(?P<values>.*?), default=(?P<width>None|\d+)\)"
    r"(?(several)(?:, \w+\(shapes=(?P=shapes), values=(?P=values), default=\w+\))*,?\))",
    re.DOTALL,
)
"""A `Padding`, or one for each bucket. States hold these only as text."""
_NO_PADDINGS = re.compile(r"paddings=\((?:None,? ?)+\)")


class Op(NamedTuple):
    text: str
    """Empty, as is `kind`, for an op that an old state does not spell out."""
    kind: str
    parameters: dict[str, str]
    """Those that are set."""

    @classmethod
    def of(cls, node: Node) -> Op:
        return cls.called(node.kind, written_parameters(node))

    @classmethod
    def called(cls, kind: str, parameters: dict[str, str]) -> Op:
        listed = ", ".join(f"{name}={value}" for name, value in parameters.items())
        return cls(f"{kind}({listed})", kind, parameters)

    @property
    def for_people(self) -> str:
        """Its `text`, with padding in the arguments that users know."""
        return _NO_PADDINGS.sub("no_padding=True", _PADDINGS.sub(_padding_arguments, self.text))

    @property
    def size(self) -> int | None:
        text = self.parameters.get("size", "")
        return int(text) if text.isdecimal() and len(text) < 19 else None


def _padding_arguments(padding: re.Match[str]) -> str:
    arguments = {
        "padded_shapes": padding["shapes"],
        "padding_values": padding["values"],
        "pad_to_bucket_boundary": "None" if padding["width"] == "None" else "True",
    }
    return "".join(f", {name}={value}" for name, value in arguments.items() if value != "None")


def outlined_nodes(root: Node) -> list[Node]:
    """Those that an outline lists, in its order."""
    return [node for node in walk(root, early_children) if node.traits.affects_output]


def described(ops: Sequence[Op]) -> str:
    """For people. It loses its middle if it is long."""
    text, half = " > ".join(op.for_people for op in ops), _MOST_SHOWN // 2
    return text if len(text) <= _MOST_SHOWN else f"{text[:half]} ... {text[-half:]}"


def compact(value: Any) -> str:
    """As JSON, which is compressed if it is long."""
    text = as_json(value)
    if len(text) <= _MOST_PLAIN:
        return text
    return _COMPRESSED + base64.b64encode(zlib.compress(text.encode(), 9)).decode()


def read_compact(saved: Any) -> Any:
    """None if it is damaged."""
    text = str(saved)
    try:
        if text.startswith(_COMPRESSED):
            packed = base64.b64decode(text.removeprefix(_COMPRESSED))
            text = zlib.decompressobj().decompress(packed, _MOST_EXPANDED).decode()
        return json.loads(text)
    except (ValueError, RecursionError, zlib.error):
        return None


def written(ops: Sequence[Op]) -> str:
    return compact([[op.kind, op.parameters] for op in ops])


def read_outline(saved: Any) -> list[Op]:
    ops = read_compact(saved)
    if not fits(ops, list_of([_is_text, _are_parameters])):
        raise CheckpointError("the state is damaged: its outline is not a list of ops")
    return [Op.called(*op) for op in ops]


def _is_text(value: Any) -> bool:
    return type(value) is str


def _are_parameters(value: Any) -> bool:
    return type(value) is dict and all(map(_is_text, value.values()))
