"""Matching the column names that a user asks for with those that a file has."""

from collections.abc import Sequence

from mploader.sources.io.damage import Damage


def normal(name: str) -> str:
    """A name without the differences of letter case and spacing that people do not notice."""
    return "_".join(name.replace("_", " ").split()).casefold()


def column_index(names: Sequence[str], wanted: str) -> int:
    same = [i for i, own in enumerate(names) if own == wanted]
    alike = same or [i for i, own in enumerate(names) if normal(own) == normal(wanted)]
    if not alike:
        raise Damage(f"there is no column {wanted!r}; the file has {list(names)}")
    if len(alike) > 1:
        raise Damage(f"the file has {len(alike)} columns called {wanted!r}")
    return alike[0]
