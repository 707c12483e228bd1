"""Matching the column names that a user asks for with those that a file has."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from mploader.io.damage import Damage

_MOST_SHOWN = 100


def normal(name: str) -> str:
    """A name without the differences of letter case and spacing that people do not notice."""
    return "_".join(name.replace("_", " ").split()).casefold()


def column_indices(names: Sequence[str], wanted: Iterable[str], advice: str = "") -> list[int]:
    """Where each wanted name is among a file's `names`. `advice` goes with an error."""
    exact, alike = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        exact[name].append(index)
        alike[normal(name)].append(index)
    indices = []
    for name in wanted:
        if not (found := exact.get(name) or alike.get(normal(name))):
            more = f" and {len(names) - _MOST_SHOWN:,} more" * (len(names) > _MOST_SHOWN)
            shown = f"{list(names[:_MOST_SHOWN])}{more}"
            raise Damage(f"there is no column {name!r}; the file has {shown}{advice}")
        if len(found) > 1:
            raise Damage(f"the file has {len(found)} columns called {name!r}{advice}")
        indices += found
    return indices
