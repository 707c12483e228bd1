"""Writing to the terminal, or to a program that reads JSON."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType


def show(*parts: RenderableType) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(part)


@contextmanager
def json_output(enabled: bool) -> Iterator[Callable[[Any], None]]:
    """Gives a function that prints the document. What else is printed goes to standard error.

    The descriptor itself is redirected, and for good, since workers and exit handlers print too.
    """
    if not enabled:
        yield print
        return
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as output:
        os.dup2(2, 1)
        yield lambda document: print(json.dumps(document, indent=2), file=output)
