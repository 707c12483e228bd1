"""The names, parameters and flags that users' code relies on. They may be added to, never changed.

Running this file as a script records what has no entry yet, and changes no other. Each parameter
and flag has an entry of its own, so that a new one can be recorded too.
"""

import inspect
import os
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import pytest
import torch
import transformers

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import mploader
import mploader.audio
import mploader.hf
import mploader.torch
import mploader.video
from compatibility.recording import output_folder, record_missing, recorded
from mploader.cli.main import cli
from support.accelerators import accelerator

FILE = "surface.json"
PROTOCOLS = {
    *("__bool__", "__len__", "__getitem__", "__iter__", "__next__"),
    *("__enter__", "__exit__", "__call__"),
}


def default_of(parameter):
    if parameter.default is parameter.empty:
        return {}
    # NumPy's integer types print alike in every version, but are named by platform.
    return {"default": "np.int64" if parameter.default is np.int64 else repr(parameter.default)}


def callable_entries(name, function, kind):
    yield name, kind
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        entry = {"kind": parameter.kind.name.lower()} | default_of(parameter)
        if parameter.kind <= parameter.VAR_POSITIONAL:
            entry["position"] = position
        yield f"{name}({parameter.name})", entry


def member_entries(name, cls, inherited=object):
    for member in dir(cls):
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        value = inspect.getattr_static(cls, member)
        if value is inspect.getattr_static(inherited, member, None) or value is vars(tuple).get(
            member
        ):
            continue
        if not hasattr(cls, member):  # One of tf.data's, which only gives advice.
            continue
        path = f"{name}.{member}"
        if isinstance(value, (staticmethod, classmethod)):
            yield from callable_entries(path, getattr(cls, member), "method of the class")
        elif callable(value):
            # Bound, so that `self` is left out.
            yield from callable_entries(path, value.__get__(object()), "method")
        else:
            yield path, "attribute"
            if getattr(value, "fset", None):
                yield f"{path} =", "settable"


def exception_entries(name, cls):
    yield name, "exception"
    exported = [getattr(mploader, each) for each in mploader.__all__]
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins" or base in exported:
            yield f"{name} < {base.__name__}", "base"


def module_entries():
    for short in mploader.__all__:
        name, value = f"mploader.{short}", getattr(mploader, short)
        if not callable(value):
            yield name, {"value": repr(value)}
        elif not isinstance(value, type):
            yield from callable_entries(name, value, "function")
        elif issubclass(value, BaseException):
            yield from exception_entries(name, value)
        else:
            # Users get a Dataset from its methods. Its constructor takes a private object.
            is_made = value is mploader.Dataset
            yield from [(name, "class")] if is_made else callable_entries(name, value, "class")
            yield from member_entries(name, value)
    for module in (mploader.audio, mploader.text, mploader.video, mploader.vision):
        for short in module.__all__:
            value = getattr(module, short)
            yield from callable_entries(f"{module.__name__}.{short}", value, "callable")
    for short in mploader.torch.__all__:
        yield f"mploader.torch.{short}", "exported"
    ours, theirs = mploader.torch.DataLoader, torch.utils.data.DataLoader
    if issubclass(ours, theirs):
        yield "mploader.torch.DataLoader < torch.utils.data.DataLoader", "base"
    yield from member_entries("mploader.torch.DataLoader", ours, inherited=theirs)


def hf_entries():
    for short in mploader.hf.__all__:
        value = getattr(mploader.hf, short)
        kind = "class" if isinstance(value, type) else "function"
        yield from callable_entries(f"mploader.hf.{short}", value, kind)
    # The Trainer's methods are those of transformers, which decides their signatures.
    if issubclass(mploader.hf.Trainer, transformers.Trainer):
        yield "mploader.hf.Trainer < transformers.Trainer", "base"
    with accelerator() as own, mploader.Loader(mploader.Dataset.range(4).batch(2), 0) as loader:
        prepared = mploader.hf.prepare(own, loader)
    yield from member_entries("prepare()", type(prepared))
    for attribute in sorted({"dataset", "epoch"} & vars(prepared).keys()):
        yield f"prepare().{attribute}", "attribute"


def key_entries(name, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}.{key}", "key"
            yield from key_entries(f"{name}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from key_entries(f"{name}[]", item)


def running_entries():
    # Slow enough for `slowest` to have something in it.
    slow = mploader.Dataset.range(4).sleep(20_000).map(int)
    dataset = mploader.Dataset.sample_from_datasets([slow])
    with mploader.Loader(dataset, 1) as loader:
        list(loader)
        yield from key_entries("stats().to_dict()", loader.stats().to_dict())
        loader.share("surface")
        with mploader.connect("surface") as shared:
            yield from member_entries("connect()", type(shared))


def command_entries(name, command):
    yield name, "command"
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for parameter in command.params:
        entry = {"required": parameter.required, "values": parameter.nargs}
        # Versions of click differ in what stands for no default, and in that of a flag.
        if type(parameter.default) in (str, int, float):
            entry["default"] = str(parameter.default)
        if parameter in arguments:
            yield (
                f"{name} {parameter.name.upper()}",
                entry | {"position": arguments.index(parameter)},
            )
        else:
            for flag in [*parameter.opts, *parameter.secondary_opts]:
                yield (
                    f"{name} {flag}",
                    entry | {"values": 0 if parameter.is_flag else entry["values"]},
                )
    for flag in command.context_settings.get("help_option_names", []):
        yield f"{name} {flag}", "help"
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_entries(f"{name} {word}", inner)


def surface():
    return dict(
        [*module_entries(), *hf_entries(), *running_entries(), *command_entries("$ mploader", cli)]
    )


def breaks_callers(name, entry, known):
    """Whether a new entry is a parameter, of something old, that cannot simply be left out."""
    if not isinstance(entry, dict):
        return False
    if "kind" in entry:
        is_optional = entry["kind"] == "keyword_only" and "default" in entry
        return name.rpartition("(")[0] in known and not is_optional
    return name.rpartition(" ")[0] in known and entry.get("required", False)


def breaches(known, today):
    changed = [
        f"{name} was {entry}, and is {today.get(name, 'gone')}"
        for name, entry in known.items()
        if today.get(name) != entry
    ]
    return changed + [
        f"{name} is new, and must be optional and passed by name"
        for name, entry in today.items()
        if name not in known and breaks_callers(name, entry, known)
    ]


CHANGED_DEFAULTS = {"mploader.Dataset.from_tar(max_record_bytes)": "None"}
"""Each has its upgrade step in the changelog, and a rule that keeps the old value for old states."""


def test_nothing_public_is_removed_or_changed():
    known = recorded(FILE)
    changed = {name: known[name] | {"default": now} for name, now in CHANGED_DEFAULTS.items()}
    assert breaches(known | changed, surface()) == []


@pytest.mark.parametrize(
    ("later", "allowed"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, new=0, c=2: 0, True),
        (lambda a, b=1, *, c=2, new: 0, False),
        (lambda a, b=1, new=0, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda renamed, b=1, *, c=2: 0, False),
    ],
)
def test_only_optional_keywords_may_be_added(later, allowed):
    known = dict(callable_entries("f", lambda a, b=1, *, c=2: 0, "function"))
    today = dict([*callable_entries("f", later, "function"), *callable_entries("g", later, "new")])
    assert (not breaches(known, today)) == allowed


@pytest.mark.parametrize(
    ("later", "allowed"),
    [
        ([click.Option(["--old", "-o"]), click.Option(["--new"])], True),
        ([click.Option(["--old"]), click.Option(["--new"], required=True)], False),
        ([click.Option(["--old"]), click.Argument(["new"])], False),
        ([click.Option(["--old"], is_flag=True)], False),
        ([], False),
    ],
)
def test_only_optional_flags_may_be_added(later, allowed):
    known = dict(command_entries("run", click.Command("run", params=[click.Option(["--old"])])))
    today = dict(command_entries("run", click.Command("run", params=later)))
    assert (not breaches(known, today)) == allowed


if __name__ == "__main__":
    into = output_folder(__doc__)
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        os.environ["MPLOADER_RUNTIME_DIR"] = sockets
        entries = surface()
    record_missing(into / FILE, entries, entries.get)
