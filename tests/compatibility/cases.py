"""Where the rows of variants.py stand when their states are recorded: alone, in lanes, on ranks."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from compatibility.inputs import SMALL
from compatibility.variants import (
    COUNT,
    FILE_ARGUMENTS,
    FILES,
    IN_MEMORY,
    INDEXED_IN_LANES,
    INDEXED_OPS,
    NOT_IN_LANES,
    OPS,
)
from mploader import Dataset


class Case(NamedTuple):
    build: Callable
    """Makes the dataset, given the folder of input files."""
    options: Mapping = {}
    """For the `Loader`."""
    kept: Callable = lambda element: element
    """The part of an element that is pinned."""


def indexed():
    return Dataset.range(COUNT)


def stream():
    return Dataset.range(COUNT).filter(bool)


def source_cases():
    for name, build in (IN_MEMORY | FILES | FILE_ARGUMENTS).items():
        yield name, Case(build)
    for name, build in (IN_MEMORY | FILES).items():
        yield f"{name}/lanes", Case(lambda f, build=build: build(f).lanes(3))
    for name, build in FILES.items():
        if name != "from_parquet":  # It is always a stream.
            yield f"{name}/shuffled", Case(lambda f, build=build: build(f).shuffle())
        yield f"{name}/blocks", Case(lambda f, build=build: build(f).shuffle_blocks())
        yield (
            f"{name}/blocks in lanes",
            Case(lambda f, build=build: build(f).shuffle_blocks(2).repeat(2).lanes(3)),
        )


def op_cases():
    for name, apply in (OPS | INDEXED_OPS).items():
        yield f"{name}/indexed", Case(lambda _, f=apply: f(indexed()))
        if name in OPS:
            yield f"{name}/stream", Case(lambda _, f=apply: f(stream()))
        if name not in NOT_IN_LANES:
            below = indexed if name in INDEXED_OPS or name in INDEXED_IN_LANES else stream
            yield f"{name}/lanes", Case(lambda _, f=apply, below=below: f(below()).lanes(3))


def rank_cases():
    blocks = lambda f: FILES["from_jsonl"](f).shuffle_blocks()
    uneven = Dataset.range(COUNT).filter(lambda x: x // 6 < [30, 20, 5][x % 3])
    builds = {
        "indexed": lambda _: indexed().shuffle().batch(7),
        "stream": lambda _: stream().shuffle(9).batch(7),
        "files": lambda f: blocks(f).batch(7),
        "endless lanes": lambda f: blocks(f).repeat().batch(7).lanes(6).take(400),
        "finite lanes": lambda _: uneven.shuffle(9).lanes(6),
        "finite lanes of blocks": lambda f: blocks(f).batch(7).lanes(6),
    }
    for name, build in builds.items():
        # Where finite lanes end, only the ranks of a real job can agree.
        for remainder in ["keep"] if name.startswith("finite") else ["drop", "pad", "keep"]:
            for rank in range(3) if name.startswith("finite") else [2]:
                options = {"rank": rank, "world_size": 3, "remainder": remainder}
                yield f"{name}/rank {rank} of 3/{remainder}", Case(build, options)


def uneven_cases():
    """Lanes over files of very different sizes, for several passes; and `split` under other ops."""

    def paths(folder, suffix):
        return [str(folder / f"{stem}.{suffix}") for stem in [*list(SMALL)[:6], "large-1"]]

    def packed(folder):
        return Dataset.from_jsonl(paths(folder, "jsonl.gz"))

    def both(folder):
        return Dataset.from_text([*paths(folder, "txt.gz")[:3], *paths(folder, "txt")[4:]])

    def part(folder):
        return FILES["from_text"](folder).split([0.7, 0.3])[1]

    def shards(folder):
        return Dataset.list_files(paths(folder, "txt.gz")).shuffle()

    def mixture(folder):
        tables = Dataset.from_parquet([folder / "small-00.parquet", folder / "large-0.parquet"])
        sources = [each.shuffle_blocks().repeat().map(str) for each in (packed(folder), tables)]
        return Dataset.sample_from_datasets(sources, [3, 1])

    def inner_part(path):
        return Dataset.from_text(path).split([0.8, 0.2])[1]

    builds = {
        "compressed": lambda f: packed(f).repeat(2).lanes(3),
        "compressed, blocks": lambda f: packed(f).shuffle_blocks(2).repeat(3).lanes(3),
        "compressed, more lanes than files": lambda f: (
            packed(f).shuffle_blocks().repeat(2).lanes(9)
        ),
        "plain and compressed": lambda f: both(f).shuffle_blocks().repeat(2).lanes(4),
        "cached": lambda f: packed(f).map(str).map(len).cache().repeat(2).lanes(3),
        "mixture": lambda f: mixture(f).lanes(4).take(2500),
        "shards, interleaved": lambda f: (
            shards(f).repeat(2).interleave(Dataset.from_text, 2).lanes(3, allow_uneven=True)
        ),
        "shards, one by one": lambda f: (
            shards(f).flat_map(Dataset.from_text).repeat(2).lanes(3, allow_uneven=True)
        ),
        "blocks of inner datasets": lambda f: shards(f).flat_map(
            lambda path: Dataset.from_text(path).shuffle_blocks()
        ),
        "split, in lanes": lambda f: part(f).shuffle().filter(bool).repeat(2).lanes(3),
        "split, mixed": lambda f: Dataset.sample_from_datasets([part(f), indexed().map(str)]),
        "split, as choices": lambda f: Dataset.choose_from_datasets(
            [indexed().repeat(), indexed().shuffle().repeat()], part(f).map(lambda x: len(x) % 2)
        ),
        "split of a part": lambda f: part(f).split([0.5, 0.5], 2)[0].shuffle().batch(7),
        "split of inner datasets": lambda f: Dataset.from_source(paths(f, "txt")[:3]).interleave(
            inner_part, 2
        ),
    }
    for name, build in builds.items():
        yield f"uneven/{name}", Case(build)


CASES = dict([*source_cases(), *op_cases(), *rank_cases(), *uneven_cases()])
