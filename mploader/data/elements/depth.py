"""Working on deeply nested values with the same room in every process."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from mploader.errors import ElementError

T = TypeVar("T")


def with_whole_stack(fn: Callable[..., T], *arguments: Any) -> T:
    """Calls a recursive function that has no effects.

    How much of the recursion limit is left depends on the caller, and so on the worker count. A new
    thread always has all of it.
    """
    try:
        return fn(*arguments)
    except RecursionError:
        from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(fn, *arguments)
    if isinstance(call.exception(), RecursionError):
        raise ElementError(
            f"the value is nested too deeply for Python's recursion limit of {sys.getrecursionlimit():,}; "
            "flatten it, or call sys.setrecursionlimit before making the loader"
        )
    return call.result()
