"""How values are pickled between processes: by cloudpickle, with arrays out of band."""

import functools
import io
import marshal
import pickle
import secrets
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from mploader_workers.serialization.deep_values import InnermostFirst

Reducer = Callable[[Any], Any]
"""Like `Pickler.reducer_override`: a reduction, or NotImplemented."""
Wrap = Callable[[Any], Any]
T = TypeVar("T")

# Classes that both processes have although they cannot import them. Pickling one by value again
# would be slow, and unpickling that would overwrite the methods of the original.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()

# Classes and functions that go by name. Every message has several, and finding out is slow.
_by_name: dict[int, Any] = {}


def share_class(cls: type, token: str | None = None) -> str:
    """Gives a class the name by which other processes will know it."""
    token = token or _tokens.get(cls) or secrets.token_hex(8)
    _classes[token], _tokens[cls] = cls, token
    return token


def _shared_class(token: str) -> type:
    return _classes[token]


_CACHED_FUNCTION: Any = type(functools.cache(int))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_class_state(cls: type, state: tuple[Callable[[type, Any], Any], Any, str]) -> None:
    """cloudpickle alone would drop the qualified name, by which a store knows a class."""
    set_state, members, qualified = state
    set_state(cls, members)
    type.__setattr__(cls, "__qualname__", qualified)


def is_importable(definition: Any) -> bool:
    """Whether another process can import a class or function by its name."""
    name = getattr(definition, "__module__", None) or "__main__"
    if name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
        return False
    found: Any = sys.modules.get(name)
    if getattr(found, "__spec__", None) is None:
        return False
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is definition


def ordinary(array: np.ndarray[Any, Any]) -> Any:
    """A reduction for an array that would come back read-only, or could not go out of band."""
    flags = array.flags
    if flags.writeable and (flags.c_contiguous or flags.f_contiguous):
        return NotImplemented
    return array.copy(order="A").__reduce_ex__(5)


class Sealed:
    """A function that arrives still pickled, and is unpickled only if it is ever called."""

    __slots__ = ("_body", "_function")

    def __init__(self, function: Callable[..., Any] | None, body: Any = b"") -> None:
        self._function, self._body = function, body

    def opened(self) -> Callable[..., Any]:
        if self._function is None:
            self._function = pickle.loads(self._body)
        return self._function

    def __call__(self, *arguments: Any) -> Any:
        return self.opened()(*arguments)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`known` has the tokens of the shared classes that the other side is sure to have."""

    def __init__(
        self,
        file: io.BytesIO,
        on_buffer: Callable[..., bool],
        reducer: Reducer,
        known: frozenset[str],
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=on_buffer)
        self._reducer = reducer
        self._known = known

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _by_name:
            return NotImplemented
        if type(value) is np.ndarray:
            return ordinary(value)
        if type(value) is Sealed:
            body = _in_band(value.opened(), self._reducer, self._known)
            return Sealed, (None, pickle.PickleBuffer(body))
        if type(value) is types.CodeType:
            # cloudpickle would drop the file name, and tracebacks would show no source.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is functools.cached_property:  # It holds a lock before Python 3.12.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is _CACHED_FUNCTION and not is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if not isinstance(value, (type, types.FunctionType)):
            return self._reducer(value)
        if isinstance(value, type) and _tokens.get(value) in self._known:
            return _shared_class, (_tokens[value],)
        reduction = super().reducer_override(value)
        if reduction is NotImplemented and is_importable(value):
            _by_name[id(value)] = value
        elif isinstance(value, type) and reduction is not NotImplemented and len(reduction) == 6:
            build, arguments, state, *_, set_state = reduction
            state = set_state, state, value.__qualname__
            return build, arguments, state, None, None, _set_class_state
        return reduction


def dumps(
    value: Any,
    on_buffer: Callable[[pickle.PickleBuffer], bool],
    reducer: Reducer,
    known: frozenset[str],
) -> bytes:
    file = io.BytesIO()
    Pickler(file, on_buffer, reducer, known).dump(value)
    return file.getvalue()


def clone(value: Any, reducer: Reducer) -> Any:
    """Pickles a value and unpickles it, to see whether it survives. Its classes are left alone."""
    return pickle.loads(_in_band(value, reducer, frozenset(_classes)))


def _in_band(value: Any, reducer: Reducer, known: frozenset[str]) -> bytes:
    return at_any_depth(lambda wrap: dumps(wrap(value), lambda _: True, reducer, known))


def at_any_depth(attempt: Callable[[Wrap], T]) -> T:
    """`attempt` pickles a value, after passing it through its argument. It may be called twice."""
    try:
        return attempt(lambda value: value)
    except (RecursionError, pickle.PicklingError) as error:
        if not isinstance(error.__cause__ or error, RecursionError):
            raise
    return attempt(InnermostFirst)
