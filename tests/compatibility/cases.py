"""Where the rows of variants.py stand when their states are recorded: alone, in lanes, on ranks."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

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


CASES = dict([*source_cases(), *op_cases(), *rank_cases()])
