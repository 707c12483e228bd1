"""Noticing an archive in which the files of one sample lie apart.

Two pieces of a sample have no field in common. So a reader need not remember keys, only which sets
of fields it has met. Once two of those are disjoint, a walk over all the headers settles the matter.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter

from mploader.io import recent
from mploader.io.damage import Refusal, is_read_error, is_transient
from mploader.io.files import File
from mploader.sources.formats.tar.members import members
from mploader.sources.formats.tar.names import UNDECIDED, Naming

Fields = frozenset[str]

_MOST_FIELD_SETS = 64
_FIRST_SAMPLES, _FIRST_BYTES = 16, 1 << 22

_checks = recent.Recent(lambda: 4096)


class SortCheck:
    """What one process knows of one archive, in whichever pieces it reads that."""

    def __init__(self) -> None:
        self._met: set[Fields] = set()
        self._is_settled = False
        self._split: str | None = None

    @classmethod
    def of(cls, file: File, naming: Naming) -> "SortCheck":
        return _checks.get(file, naming, cls)

    def refusal(
        self, file: File, naming: Naming, field_sets: list[Fields], most_bytes: int
    ) -> Refusal | None:
        """Given the fields of some more samples. No member over `most_bytes` is decompressed."""
        if not self._met and file.remote is None and any(len(each) == 1 for each in field_sets):
            # Or the user's code would trip over the missing field before this could say why.
            first = islice(_samples(file, naming, _FIRST_BYTES, _FIRST_BYTES), _FIRST_SAMPLES)
            field_sets = [*field_sets, *(fields for _, fields in first)]
        for fields in set(field_sets) - self._met:
            if not self._is_settled and any(map(fields.isdisjoint, self._met)):
                self._split = _split_sample(_samples(file, naming, most_bytes, None))
                self._is_settled = True
            if len(self._met) < _MOST_FIELD_SETS:
                self._met.add(fields)
        if self._split is None:
            return None
        return Refusal(
            f"{self._split} are not neighbours in the archive, so each would be a sample without "
            "the other. Make it with `tar --sort=name`, or pass allow_unsorted=True if they are "
            "different samples"
        )


def _split_sample(samples: Iterable[tuple[str, Fields]]) -> str | None:
    """Two of its files. A key that comes again with the same fields is just another sample."""
    earlier, shared = dict[str, Fields](), dict[Fields, Fields]()
    for key, fields in samples:
        if (first := earlier.setdefault(key, shared.setdefault(fields, fields))).isdisjoint(fields):
            return f"{key}.{min(first)} and {key}.{min(fields)}"
    return None


def _samples(
    file: File, naming: Naming, most_bytes: int, stop: int | None
) -> Iterator[tuple[str, Fields]]:
    """Where it cannot seek, it ends before a member that is over `most_bytes` or goes past `stop`."""

    def names() -> Iterator[tuple[str, str]]:
        with file.open() as data:
            for member in members(data):
                if (named := naming.of(member)) and named[1] != UNDECIDED:
                    yield named
                is_far = stop is not None and data.offset + member.size > stop
                if data.size is None and (is_far or member.size > most_bytes):
                    raise _Enough
                data.skip(member.size, member.name)

    try:
        for key, run in groupby(names(), itemgetter(0)):
            yield key, frozenset(field for _, field in run)
    except _Enough:
        return
    except Exception as error:
        # Damage is for the reader to report, after the samples before it.
        if is_transient(error) or not is_read_error(error):
            raise


class _Enough(Exception):
    """Ends a walk without the sample that it is in, some of whose fields may be yet to come."""
