"""Hashing functions, classes and modules: the user's own by content, and libraries by version."""

import functools
import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from mploader.functions.introspection import closure_of, is_library, version_of
from mploader.store.keys.bytecode import Attributes, Import, code_parts, uses_of
from mploader.store.keys.data_hash import DataHasher, Parts, Unhashable
from mploader_workers.serialization.pickling import is_importable

_CACHED_FUNCTION = type(functools.cache(int))
_BUILT_IN_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_SLOTS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
)
_HEAP_TYPE = 1 << 9
_NOTING = "mploader.plan.written_calls"
"""It wraps the methods of `Dataset` for `explain`, which must not change a key."""
_CLASS_BOOKKEEPING = frozenset(
    {
        *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"),
        *("__dataclass_fields__", "__dataclass_params__", "__annotations__", "_abc_impl"),
    }
)


class Hasher(DataHasher):
    def __init__(self) -> None:
        super().__init__()
        self._libraries: dict[str, Any] = {}

    def library(self, module: Any) -> Any:
        """What stands for a library's module, or None for one of the user's."""
        if not isinstance(module, str):
            return None
        if module not in self._libraries:
            self._libraries[module] = self.installed(module) if is_library(module) else None
        return self._libraries[module]

    def installed(self, module: str) -> Any:
        version = version_of(module.partition(".")[0])
        return version and (module, version)

    def object_parts(self, value: Any) -> Parts:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function_parts(value)
        if kind is types.CodeType:
            return "code", *code_parts(value)
        if issubclass(kind, type):
            return self._class_parts(value)
        if issubclass(kind, types.ModuleType):
            return self._module_parts(value)
        if kind is types.MethodType:
            return "method", value.__func__, value.__self__
        if issubclass(kind, _BUILT_IN_METHODS):
            return "built in", value.__name__, value.__self__, self._home(value)
        if kind in _SLOTS:
            return "slot", value.__name__, value.__objclass__
        if kind in (staticmethod, classmethod, _CACHED_FUNCTION):
            return kind.__name__, value.__wrapped__
        if kind is functools.cached_property:
            return "cached property", value.func
        if issubclass(kind, property):
            return "property", kind, value.fget, value.fset, value.fdel
        return self.instance_parts(value)

    def instance_parts(self, value: Any) -> Parts:
        return super().object_parts(value)

    def named_parts(self, value: Any, name: str) -> Parts:
        home = getattr(value, "__module__", None)
        own = None if self.library(home) else getattr(value, "__dict__", None)
        return "named", name, type(value), self._home(value), own

    def _home(self, definition: Any) -> Any:
        """Its library; or the bytes of its module, if the user has compiled that."""
        name = getattr(definition, "__module__", None)
        if library := self.library(name):
            return library
        path = getattr(sys.modules.get(name or ""), "__file__", None) or ""
        return Path(path).read_bytes() if path.endswith(tuple(EXTENSION_SUFFIXES)) else None

    def _function_parts(self, function: types.FunctionType) -> Parts:
        named = function
        if function.__globals__.get("__name__") == _NOTING:
            function = vars(function)["__wrapped__"]
        code, scope = function.__code__, function.__globals__
        library = self.library(scope.get("__name__"))
        if library and self.library(function.__module__) and is_importable(named):
            return "library function", library, function.__module__, function.__qualname__
        uses, used = uses_of(code), list[Any]()
        for name, value in closure_of(function):
            used += self._read(name, value, uses.cells.get(name, [()]))
        if not library:
            if "globals" in uses.globals and "globals" not in scope:
                self.unknown_globals(function)
            module = sys.modules.get(scope.get("__name__", ""))
            owner = module if getattr(module, "__dict__", None) is scope else None
            self.note_assigned(owner, uses.assigned_globals)
            for name, chains in uses.globals.items():
                if name in scope:
                    self.note_read(owner, name)
                    used += self._read(name, scope[name], chains)
            for statement in uses.imports:
                used += self._imported(statement, scope.get("__package__"))
            used += [(name, os.environ[name]) for name in uses.environment if name in os.environ]
        defaults = function.__defaults__, function.__kwdefaults__
        return "function", function.__name__, library, code, *defaults, vars(function), *used

    def unknown_globals(self, function: types.FunctionType) -> None:
        raise Unhashable(f"globals(), in {function.__name__}")

    def note_read(self, owner: Any, name: str) -> None:
        """Told of each variable of a user's module or class that is hashed."""

    def note_assigned(self, owner: Any, names: set[str]) -> None:
        """Told of the globals that a function sets itself."""

    def _read(self, name: str, value: Any, chains: list[Attributes]) -> Iterator[Any]:
        """Of `args.size`, only the size, so that `args.rank` makes no difference."""
        for chain in [()] if () in chains else chains:
            reached = value
            for attribute in chain:
                if attribute == "backend_tokenizer":  # Here its own truncation does count.
                    attribute = "_tokenizer"
                if not self._is_stored(reached, attribute):
                    break
                if isinstance(reached, types.ModuleType):
                    self.note_read(reached, attribute)
                reached = vars(reached)[attribute]
            yield from (name, chain, reached)

    def _is_stored(self, owner: Any, attribute: str) -> bool:
        """Whether reading the attribute runs no code, and gives what is in the owner's `__dict__`."""
        kind = type(owner)
        if issubclass(kind, type) or (kind is types.ModuleType and self.library(owner.__name__)):
            return False
        return (
            kind.__dictoffset__ != 0
            and isinstance(kind.__getattribute__, types.WrapperDescriptorType)
            and attribute in getattr(owner, "__dict__", ())
            and not hasattr(getattr(kind, attribute, None), "__set__")
        )

    def _imported(self, statement: Import, package: str | None) -> list[Any]:
        try:
            name = importlib.util.resolve_name("." * statement.level + statement.module, package)
            if library := self.library(name):
                return [library]
            module = self.load(name)
            if not statement.names:
                return [module, self.load(name.partition(".")[0])]
            found = []
            for each in statement.names if module is not None else ():
                if hasattr(module, each):
                    self.note_read(module, each)
                    found.append(getattr(module, each))
                else:
                    found.append(self.load(f"{name}.{each}"))
            return found
        except ImportError:  # The function will meet that too.
            return ["not found"]

    def load(self, module: str) -> types.ModuleType | None:
        return importlib.import_module(module)

    def _class_parts(self, kind: type) -> Parts:
        # A class that a library has made for the user, as `make_dataclass` does, has no name there.
        is_native = not kind.__flags__ & _HEAP_TYPE or not any(
            isinstance(each, (types.FunctionType, staticmethod)) for each in vars(kind).values()
        )
        library = self.library(kind.__module__)
        if library and (is_importable(kind) or (is_native and not issubclass(kind, tuple))):
            return "library class", library, kind.__qualname__
        names = [name for name in vars(kind) if name not in _CLASS_BOOKKEEPING]
        for name in names:
            self.note_read(kind, name)
        return (
            *("class", kind.__module__, kind.__qualname__, self._home(kind), type(kind)),
            *(kind.__bases__, vars(kind).get("__annotations__", {}), names),
            *(vars(kind)[name] for name in names),
        )

    def _module_parts(self, module: types.ModuleType) -> Parts:
        if library := self.library(module.__name__):
            return "library", library
        names = [n for n in vars(module) if not n.startswith("__") or n == "__getattr__"]
        for name in names:
            self.note_read(module, name)
        return "module", module.__name__, names, *(vars(module)[name] for name in names)
