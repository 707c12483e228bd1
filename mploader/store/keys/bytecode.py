"""What a function's code takes from outside itself."""

import dis
import functools
from collections import defaultdict
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

from mploader.functions.introspection import nested_codes

Attributes = tuple[str, ...]

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_LONGEST_CHAIN = 8


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...]
    """Those after `from module import`."""


class Uses(NamedTuple):
    """Each variable comes with the chains of attributes that are read from it.

    `args.size` gives the chain `("size",)` for `args`, and a use of all of `args` gives `()`.
    """

    globals: dict[str, list[Attributes]]
    cells: dict[str, list[Attributes]]
    assigned_globals: set[str]
    imports: list[Import]
    environment: list[str]
    """Its strings, if it looks at the environment: any of them may name a variable."""


@functools.lru_cache(4096)
def uses_of(code: CodeType) -> Uses:
    """With those of the functions, classes and comprehensions inside it."""
    uses = Uses(defaultdict(list), defaultdict(list), set(), [], [])
    for each in nested_codes(code):
        if not {"environ", "getenv"}.isdisjoint(each.co_names):
            uses.environment.extend(const for const in each.co_consts if type(const) is str)
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in _GLOBAL_LOADS or step.opname in _CELL_LOADS:
                following = steps[index + 1 : index + _LONGEST_CHAIN]
                loads = takewhile(lambda step: step.opname in _ATTRIBUTE_LOADS, following)
                chain = tuple(load.argval for load in loads)
                chains = (uses.cells if step.opname in _CELL_LOADS else uses.globals)[step.argval]
                if chain not in chains:
                    chains.append(chain)
            elif step.opname == "STORE_GLOBAL":
                uses.assigned_globals.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                level, names = (operand.argval for operand in steps[index - 2 : index])
                uses.imports.append(Import(step.argval, level, names or ()))
    return uses


def code_parts(code: CodeType) -> tuple[Any, ...]:
    """All but its file and its line numbers."""
    return (
        code.co_name,
        code.co_code,
        getattr(code, "co_exceptiontable", None),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        code.co_consts,
    )
