"""Refusing what an `async def` function returns to a caller that does not await it.

`lambda x: fetch(x)` looks like any other function, so only its result shows the mistake.
"""

from itertools import islice
from types import AsyncGeneratorType, CoroutineType
from typing import Any, TypeVar

from mploader.errors import ChoiceNeeded

T = TypeVar("T")

UNAWAITED = frozenset({CoroutineType, AsyncGeneratorType})
_CONTAINERS = (tuple, list, dict)
_LEVELS, _MOST_FIELDS = 3, 32


def awaited(result: T) -> T:
    """The result of a user's function. Raises if it is a coroutine, or has one among its fields."""
    if (found := _unawaited_in(result, _LEVELS)) is None:
        return result
    if type(found) is AsyncGeneratorType:
        raise ChoiceNeeded(
            f"the function returned an async generator, of {found.__qualname__}, which no op can "
            "run. Gather its items into a list in an async def function, pass that function to "
            "map, and follow the map with flat_map(list)"
        )
    found.close()  # Or Python would add a warning.
    raise ChoiceNeeded(
        f"the function called {found.__qualname__}, which is an async def, and did not await it. "
        "Do the waiting in a map or random_map, and pass that op an async def function that awaits "
        "the call, or a functools.partial of one, and not a lambda. Elsewhere, use asyncio.run"
    )


def _unawaited_in(value: Any, levels: int) -> Any:
    """A list may be long, and its items are mostly alike, so the first stands for all."""
    if (kind := type(value)) in UNAWAITED:
        return value
    if levels and kind in _CONTAINERS:
        for part in islice(
            value.values() if kind is dict else value, 1 if kind is list else _MOST_FIELDS
        ):
            if (found := _unawaited_in(part, levels - 1)) is not None:
                return found
    return None


def has_unawaited(results: list[Any], kinds: set[type]) -> bool:
    """`kinds` are the results' types. To cost nothing for each, it looks inside the first alone."""
    return not UNAWAITED.isdisjoint(kinds) or _unawaited_in(results[0], _LEVELS) is not None
