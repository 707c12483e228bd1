"""The classes of records, by name. Reading a store imports nothing and runs none of their code."""

import dataclasses
import functools
from collections import OrderedDict, namedtuple
from typing import Any

from mploader.data.elements.ragged import Ragged
from mploader.data.elements.structure import Layout

Classes = dict[str, type]

_PLAIN: Classes = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "tuple": tuple,
    "list": list,
    "Ragged": Ragged,
}
_stand_ins: set[type] = set()


def class_name(layout: Layout) -> str:
    """One of `_PLAIN`, or else `namedtuple` or `dataclass`, the module, the name and the fields."""
    kind = layout.kind
    if _PLAIN.get(kind.__name__) is kind:
        return kind.__name__
    fields = getattr(kind, "_fields", layout.keys)
    family = "namedtuple" if issubclass(kind, tuple) else "dataclass"
    return " ".join([family, kind.__module__, kind.__qualname__, *fields])


def names_in(encoding: Any) -> set[str]:
    """Those of the user's own classes."""
    if type(encoding) is not list or not encoding:
        return set()
    if encoding[0] == "record":
        return {encoding[1]} - _PLAIN.keys() | names_in(encoding[3])
    return set().union(*map(names_in, encoding))


class UndefinedClass(LookupError):
    """Its text describes the class."""


def class_called(name: str, known: Classes, stand_in: bool = False) -> type:
    """One that this process has defined, or else a `stand_in` with the same name and fields."""
    if name not in known:
        if (found := _PLAIN.get(name) or _defined(name)) is None and not stand_in:
            _, module, qualified, *fields = name.split(" ")
            raise UndefinedClass(f"{module}.{qualified}({', '.join(fields)}), which is not defined")
        known[name] = found or _stand_in(name)
    return known[name]


def _defined(name: str) -> type | None:
    """The latest, since a notebook may have run its definition several times."""
    found, seen, pending = None, set[int](), list[type]([object])
    for kind in pending:
        subclasses: list[type] = type.__subclasses__(kind)
        below = [each for each in subclasses if id(each) not in seen]
        seen.update(map(id, below))
        pending += below
        if (
            f" {type.__getattribute__(kind, '__qualname__')} " in f"{name} "
            and _name_of(kind) == name
            and kind not in _stand_ins
        ):
            found = kind
    return found


def _name_of(kind: type) -> str | None:
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return class_name(Layout(kind, ()))
    if dataclasses.is_dataclass(kind):
        return class_name(Layout(kind, tuple(field.name for field in dataclasses.fields(kind))))
    return None


@functools.cache
def _stand_in(name: str) -> type:
    family, module, qualified, *fields = name.split(" ")
    short = qualified.rpartition(".")[2]
    kind: type = (
        namedtuple(short, fields, rename=True)
        if family == "namedtuple"
        else dataclasses.make_dataclass(short, fields)
    )
    # Saved again, its elements then name the real class.
    kind.__module__, kind.__qualname__ = module, qualified
    _stand_ins.add(kind)
    return kind
