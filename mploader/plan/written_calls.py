"""The calls that built a pipeline, as short text for `explain`.

An op's own attributes are not its arguments, and the few that it shows enter stored states. So each
method notes what it was given. It keeps text, since to keep the values would keep their memory.
"""

import datetime
import functools
import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, TypeVar

import numpy as np

from mploader.data.elements.tensors import is_tensor
from mploader.graph.node import Call, Node, Pipeline, children, walk
from mploader.terminal import without_secrets

C = TypeVar("C", bound=type)

_LEVELS, _WIDTH, _LONGEST_SEARCHED = 3, 120, 1 << 13
_NAMED = (type, FunctionType, BuiltinFunctionType, MethodDescriptorType, np.ufunc)
_PLAIN = (float, complex, range, Decimal, Fraction, np.generic, np.dtype, Enum)
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}
_PASSED_ON = frozenset({"args", "initial_state", "storage_options"})

_is_inside = ContextVar("is_inside", default=False)
"""Whether a method is running. The calls that it makes itself are not the user's."""


def written(value: Any, levels: int = _LEVELS, hides_text: bool = False) -> str:
    """Short, and without addresses or the secrets of URLs. It runs none of the user's code.

    `hides_text` is for what goes to the user's own code or to a file system, where any text may be a
    credential. The keys of a dict are still shown.
    """
    kind = type(value)
    if hides_text and isinstance(value, (str, bytes)):
        return "***"
    if value is None or kind is bool or (kind is int and value.bit_length() < _WIDTH):
        return repr(value)
    if isinstance(value, (str, PurePath)):
        return _text(str(os.fspath(value)))
    if isinstance(value, bytes):
        return repr(value) if len(value) <= 16 else f"<{len(value):,} bytes>"
    if isinstance(value, _NAMED):
        return value.__name__
    if isinstance(value, (*_PLAIN, *_TIMES)) or _is_arrow_expression(kind):
        return _cut(without_secrets(str(value)))
    if isinstance(value, np.ndarray) or is_tensor(value):
        what = "array" if isinstance(value, np.ndarray) else "tensor"
        return f"<{_cut(str(value.dtype))} {what} of shape {tuple(value.shape)}>"
    if kind is MethodType:
        owner = value.__self__ if isinstance(value.__self__, type) else type(value.__self__)
        return f"{owner.__name__}.{written(value.__func__)}"
    return (levels and _with_parts(value, levels - 1, hides_text)) or f"<{kind.__name__}>"


def _is_arrow_expression(kind: type) -> bool:
    return kind.__name__ == "Expression" and kind.__module__.startswith("pyarrow.")


def _text(text: str) -> str:
    """Secrets go before it is cut, and no longer looks like a URL."""
    if len(text) > _LONGEST_SEARCHED:
        return f"<{len(text):,} characters>"
    return repr(_cut(without_secrets(text)))


def _cut(text: str) -> str:
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH // 2]}...{text[-_WIDTH // 2 :]}"


def _with_parts(value: Any, levels: int, hides_text: bool) -> str | None:
    kind, hides_text = type(value), hides_text or type(value) is functools.partial
    part = functools.partial(written, levels=levels, hides_text=hides_text)
    if kind in _BRACKETS:
        items = _listed(map(part, value), len(value))
        return (
            _BRACKETS[kind][0]
            + items
            + "," * (kind is tuple and len(value) == 1)
            + _BRACKETS[kind][1]
        )
    if kind in (dict, OrderedDict, defaultdict):
        pairs = (f"{written(key, levels)}: {part(item)}" for key, item in value.items())
        return f"{{{_listed(pairs, len(value))}}}"
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        fields = (f"{k}={part(v)}" for k, v in zip(kind._fields, value, strict=False))
        return f"{kind.__name__}({_listed(fields, len(value))})"
    if kind is functools.partial:
        parts = [part(each) for each in (value.func, *value.args)]
        parts += [f"{name}={part(each)}" for name, each in value.keywords.items()]
        return f"partial({_listed(parts, len(parts))})"
    return None


def _listed(texts: Iterable[str], count: int) -> str:
    shown, room = list[str](), _WIDTH // 2
    for text in texts:
        shown.append(text)
        if (room := room - len(text) - 2) < 0 and len(shown) < count - 1:
            return f"{', '.join(shown)}, and {count - len(shown):,} more"
    return ", ".join(shown)


def _arguments(
    names: tuple[str, ...], args: tuple[Any, ...], named: dict[str, Any]
) -> Iterator[str]:
    """The first needs no name, and `name` is shown as the op's label."""
    unnamed = 1 if names else len(args)
    for value in args[: unnamed * (names[:1] != ("name",))]:
        yield written(value, hides_text=not _PASSED_ON.isdisjoint(names[:1]))
    for name, value in [*zip(names[1:], args[unnamed:], strict=False), *named.items()]:
        if name != "name":
            yield f"{name}={written(value, hides_text=name in _PASSED_ON)}"


def _note(root: Node, method: str, arguments: str) -> None:
    """On the ops that this call has added. The one that is most like the method shows the arguments."""
    if root.identity.call is not None:
        return
    if all(node.identity.call for node in children(root)):  # Inner datasets are built very often.
        root.identity.call = Call(method, arguments)
        return
    made = list(walk(root, lambda node: [n for n in children(node) if n.identity.call is None]))
    main = next((node for node in made if method in (node.kind, node.name)), root)
    for node in made:
        node.identity.call = Call(method, arguments if node.identity is main.identity else None)


def _noted(method: Any, owner: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if _is_inside.get():
        return method(owner, *args, **named)
    token = _is_inside.set(True)
    try:
        result = method(owner, *args, **named)
    finally:
        _is_inside.reset(token)
    names = method.__code__.co_varnames[1 : method.__code__.co_argcount]
    arguments = ", ".join(_arguments(names, args, named))
    for each in (result,) if isinstance(result, Pipeline) else result:
        _note(each._node, method.__name__, arguments)
    return result


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    # A class method that is given to `flat_map` is pickled by value, with the globals that it reads.
    @functools.wraps(method)
    def noting(self: Any, /, *args: Any, **named: Any) -> Any:
        return _noted(method, self, args, named)

    return noting


def noting_calls(kind: C) -> C:
    """For a class whose public methods each return a dataset, or several."""
    for name, member in list(vars(kind).items()):
        if isinstance(member, classmethod):
            setattr(kind, name, classmethod(_noting(member.__func__)))
        elif isinstance(member, FunctionType) and name[0] != "_" and name != "apply":
            setattr(kind, name, _noting(member))  # The calls inside `apply` are the user's own.
    return kind
