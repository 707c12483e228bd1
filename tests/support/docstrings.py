"""What every public name needs: a place in the reference, its arguments explained, and an example."""

import ast
import builtins
import doctest
import inspect
import re
from functools import cache

from mploader import Dataset, Loader
from support import ROOT

GIVEN_NAMES = {"Dataset": Dataset, "Loader": Loader}
"""The reference says that examples assume these. They must import anything else."""


def members_of(path, cls):
    """Ours, without those that fill in the interface of another library's class."""
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("mploader")]
    for name in dir(cls):
        # hasattr leaves out those of tf.data's that only give advice.
        if name.startswith("_") or not hasattr(cls, name):
            continue
        value = getattr(cls, name)
        value = getattr(value, "fget", None) or getattr(value, "func", value)
        if callable(value) and not any(hasattr(base, name) for base in foreign):
            yield f"{path}.{name}", value


def public_names(module):
    for name in module.__all__:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield path, value
        if isinstance(value, type):
            yield from members_of(path, value)


@cache
def in_the_reference():
    pages = ROOT.glob("docs/reference/*.md")
    return {path for page in pages for path in re.findall(r"(?m)^::: (\S+)", page.read_text())}


def parameters_of(value):
    if isinstance(value, type):
        # Users make no Dataset or exception themselves, and the drop-in has torch's arguments.
        is_inherited = not {"__init__", "__new__"} & vars(value).keys()
        if value is Dataset or issubclass(value, Exception) or is_inherited:
            return []
    names = [name for name in inspect.signature(value).parameters if name != "self"]
    fields = getattr(value, "__dataclass_fields__", None)
    return names if fields is None else [name for name in names if name in value.__annotations__]


def undefined_names(source):
    read, defined = set(), {*GIVEN_NAMES, *dir(builtins)}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                read.add(name)
            case ast.alias(name=name, asname=alias):
                defined.add(alias or name.partition(".")[0])
            case ast.Name(id=name) | ast.arg(arg=name):
                defined.add(name)
            case ast.FunctionDef(name=name) | ast.ExceptHandler(name=name):
                defined.add(name)
    return read - defined


def faults_of(path, value):
    if path not in in_the_reference():
        yield f"no page of docs/reference has the line `::: {path}`"
    if not callable(value):
        return
    text = inspect.cleandoc(value.__doc__ or "")
    section = re.search(r"(?ms)^(?:Args|Attributes):$(.*?)(?=^\S|\Z)", text)
    explained = re.findall(r"(?m)^    \**(\w+): \S", section[1]) if section else []
    if explained != parameters_of(value):
        yield f"its Args must explain {parameters_of(value)}, and has {explained}"
    examples = doctest.DocTestParser().get_examples(text.partition("\nExamples:\n")[2])
    source = "".join(each.source for each in examples if doctest.SKIP not in each.options)
    # An origin is only ever returned, so its example shows it in the output.
    shown = source + "".join(each.want for each in examples)
    if not re.search(rf"\b{path.rpartition('.')[2]}\b", shown):
        yield "it has no example that uses it, under `Examples:`"
    if names := undefined_names(source):
        yield f"its example does not import {sorted(names)}"
