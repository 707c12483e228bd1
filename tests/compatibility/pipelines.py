"""The pipelines that test_pipelines.py pins, by golden file. Add cases, and never change one."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from compatibility.inputs import MEDIUM, SMALL
from mploader import Dataset
from support.battery import OPS, FixedDraws, array_of, run_of


class Case(NamedTuple):
    build: Callable
    """Makes the dataset, given the folder of input files."""
    share: tuple = (0, 1, "drop")
    """The rank, the world size and the remainder."""
    other_shares: tuple = ()
    """Those under which its states are also resumed."""
    edges: bool = False
    """Whether to record states at the very start and end of the epoch, and after it."""


def with_draw(*arguments):
    *element, rng = arguments
    return {"element": element, "draw": int(rng.bit_generator.random_raw())}


# Files

SOURCES = {
    "txt": Dataset.from_text,
    "jsonl": Dataset.from_jsonl,
    "csv": partial(Dataset.from_csv, columns={"n": int, "text": str}),
    "tfrecord": Dataset.from_tfrecord,
    "tar": Dataset.from_tar,
    "npy": Dataset.from_npy,
    "parquet": Dataset.from_parquet,
}
FEW, MANY = list(MEDIUM), list(SMALL)
# Either side of the count above which CSV, TFRecord and tar files are not split.
EIGHT = [*MANY[1:4], "large-0", *MANY[4:7], "large-1"]
NINE = [MANY[0], *EIGHT]


def paths(folder, stems, suffix):
    return [str(folder / f"{stem}.{suffix}") for stem in stems]


def source(folder, stems, suffix):
    return SOURCES[suffix.partition(".")[0]](paths(folder, stems, suffix))


def listed(folder, stems, suffix):
    return Dataset.list_files(paths(folder, stems, suffix))


def utf16(folder):
    return Dataset.from_text(paths(folder, [*FEW, "large-1"], "utf16"), encoding="utf-16")


def images(folder, name):
    return Dataset.from_image_folder(folder / f"{name}-images")


THEN = {
    "in order": lambda d: d,
    "shuffled": lambda d: d.shuffle(),
    "buffer": lambda d: d.shuffle(10),
}


def read_as(name, build, ways):
    for way in ways:
        yield f"{name}/{way}", Case(lambda folder, way=way: THEN[way](build(folder)))


def format_cases(suffix):
    def of(stems, compression=""):
        return partial(source, stems=stems, suffix=suffix + compression)

    streamed = ["in order", "buffer"]
    if suffix == "parquet":
        yield from read_as("parquet/few", of(FEW), streamed)
        yield from read_as("parquet/many", of(MANY), streamed)
        yield from read_as("parquet/long row groups", of(["large-0"]), streamed)
    else:
        yield from read_as(f"{suffix}/few", of(FEW), ["shuffled", "buffer"])
        yield from read_as(f"{suffix}/many", of(MANY), ["in order"])
        yield from read_as(f"{suffix}/8 with parts", of(EIGHT), ["in order"])
        yield from read_as(f"{suffix}/9 with parts", of(NINE), THEN)
        yield from read_as(f"{suffix}/few, gzip", of(FEW, ".gz"), streamed)
        large = [*MANY[:3], "large-1", *MANY[3:8]]
        yield from read_as(f"{suffix}/many, gzip, one large", of(large, ".gz"), ["in order"])
    yield (
        f"{suffix}/interleaved",
        Case(lambda f: listed(f, MANY, suffix).shuffle().interleave(SOURCES[suffix], 3, 2)),
    )
    damaged = of([MANY[0], "damaged", MANY[1]])
    yield f"{suffix}/damaged", Case(lambda f: damaged(f).ignore_errors())


def file_cases():
    for suffix in SOURCES:
        yield from format_cases(suffix)
    for suffix in ["jsonl.zst", "txt.bz2", "tar.xz", "csv.zip"]:
        yield from read_as(suffix, partial(source, stems=FEW, suffix=suffix), ["buffer"])
    yield from read_as("utf-16", utf16, ["in order", "buffer"])
    yield from read_as("images/few", partial(images, name="few"), ["in order", "shuffled"])
    yield from read_as("images/many", partial(images, name="many"), ["buffer"])
    builds = {
        "images/damaged": lambda f: images(f, "damaged").ignore_errors(),
        "txt/damaged, gzip": lambda f: source(f, ["damaged", FEW[0]], "txt.gz").ignore_errors(),
        "jsonl/damaged, shuffled": lambda f: (
            source(f, ["damaged"], "jsonl").shuffle().ignore_errors()
        ),
        "tfrecord/damaged, buffer": lambda f: (
            source(f, [FEW[0], "damaged", FEW[2]], "tfrecord").shuffle(10).ignore_errors()
        ),
        "csv/values as text": lambda f: Dataset.from_csv(f / "medium-*.csv"),
        "parquet/columns, batched": lambda f: Dataset.from_parquet(
            f / "medium-*.parquet", ["n"]
        ).batch(7),
        "plain and gzip together": lambda f: Dataset.from_text(
            [f / "large-1.txt", f / "medium-0.txt.gz", f / "medium-1.txt"]
        ),
        "interleave/parts, buffer": lambda f: (
            listed(f, NINE, "tar").shuffle().interleave(Dataset.from_tar).shuffle(50)
        ),
        "interleave/gzip": lambda f: (
            listed(f, FEW, "jsonl.gz").shuffle().interleave(Dataset.from_jsonl, 2)
        ),
        "interleave/shuffled inside": lambda f: listed(f, FEW, "txt").interleave(
            lambda path: Dataset.from_text(path).shuffle().random_map(with_draw), 2
        ),
        "flat_map/parts": lambda f: listed(f, NINE, "csv").flat_map(Dataset.from_csv),
        "flat_map/row groups": lambda f: listed(f, FEW, "parquet").flat_map(Dataset.from_parquet),
        "flat_map/gzip, draws inside": lambda f: listed(f, FEW, "tfrecord.gz").flat_map(
            lambda path: Dataset.from_tfrecord(path).random_map(with_draw)
        ),
        "mix/streams": lambda f: Dataset.sample_from_datasets(
            [source(f, FEW, "txt.gz"), source(f, ["large-1"], "tar"), source(f, FEW, "parquet")],
            [3, 1, 2],
        ),
        "mix/shuffled, endless": lambda f: Dataset.sample_from_datasets(
            [source(f, FEW[:1], suffix).shuffle().repeat() for suffix in ["jsonl", "csv", "npy"]]
        ).take(1600),
        "mix/zip": lambda f: Dataset.zip(source(f, FEW, "txt"), source(f, MANY, "npy")),
        "mix/concatenate, shuffled": lambda f: (
            source(f, FEW[:1], "txt").concatenate(source(f, FEW[1:2], "jsonl")).shuffle()
        ),
        "take, shuffled/txt": lambda f: source(f, EIGHT, "txt").take(1100).shuffle(),
        "take, shuffled/tar": lambda f: source(f, MANY, "tar").take(500).shuffle(),
        "take, shuffled/past the end": lambda f: source(f, FEW[:1], "csv").take(999).shuffle(),
        "skip and shard": lambda f: source(f, EIGHT, "jsonl").skip(5).shard(3, 1),
        "map, shuffled": lambda f: source(f, FEW, "txt").map(len).shuffle(),
        "repeat/parts": lambda f: source(f, ["large-1"], "tfrecord").repeat(3),
        "repeat/shuffled": lambda f: source(f, FEW[:1], "txt").shuffle().repeat(3),
        "repeat/gzip, buffer": lambda f: source(f, FEW[:1], "csv.gz").repeat(4).shuffle(10),
        "repeat/row groups, endless": lambda f: source(f, FEW[:1], "parquet").repeat().take(1500),
    }
    for name, build in builds.items():
        yield name, Case(build)
    yield "edges/stream", Case(lambda f: source(f, MANY[:2], "txt"), edges=True)
    yield "edges/shuffled", Case(lambda f: source(f, MANY[:2], "txt").shuffle(), edges=True)


# Ops


def indexed(count=1800):
    return Dataset.range(count).shuffle()


def stream(count=1800):
    """Long enough for the buffer to move its anchor, which is up to a chunk later than it may."""
    return Dataset.range(count).filter(bool).shuffle(9)


def long_run(x):
    return list(range(100 * x, 100 * x + 40 + 9 * x))


INNERS = {
    "list": long_run,
    "iterator": lambda x: iter(long_run(x)),
    "indexed dataset": lambda x: Dataset.from_source(long_run(x)).shuffle().random_map(with_draw),
    "stream dataset": lambda x: stream(40 + 9 * x).random_map(with_draw),
}


def running_total(box):
    def step(state, x):
        return box([(sum(state) * 7 + int(x)) % 991]), int(sum(state))

    return lambda d: d.scan(box([1]), step)


def mixed_state(state, x):
    total, recent = state["total"] + float(x) / 4, (*state["recent"][1:], str(x))
    return {"total": total, "recent": recent, "last": np.int32(x)}, (total, recent[0])


def op_cases():
    # These rows end early, or are slow at this length. Cases below stand in for them.
    left_out = {"repeat_forever", "take", "take_while", "zip", "interleave"}
    # These have no position of their own, like `map`.
    left_out |= {"random_map", "seed_globals", "sleep"}
    for name, build in OPS.items():
        if name not in left_out:
            yield f"{name}/stream", Case(lambda _, build=build: build(FixedDraws())[0](stream()))
    choices = Dataset.from_tensor_slices([0, 1, 1, 0, 1]).repeat()
    applied = {
        "buffer of 100": lambda d: d.shuffle(100),
        "buffer, fixed seed": lambda d: d.shuffle(20, seed=5, reshuffle_each_iteration=False),
        "endless repeat": lambda d: d.take(700).repeat().take(1800),
        "late take_while": lambda d: d.enumerate().take_while(lambda i, x: i < 1750),
        "long zip": lambda d: Dataset.zip(d, {"k": stream(1750)}),
        "scan of a list": running_total(list),
        "scan of an array": running_total(np.array),
        "scan of a dict": lambda d: d.scan(
            {"total": 0.0, "recent": ("", ""), "last": np.int32(0)}, mixed_state
        ),
        "rare bucket": lambda d: d.map(array_of).bucket_by_sequence_length(len, [1, 4], [90, 3, 7]),
        "pack across elements": lambda d: d.map(run_of).pack(11),
        "cache, repeated": lambda d: d.cache().repeat(2),
        "long choice": lambda d: Dataset.choose_from_datasets([d, indexed()], choices),
        "long mix": lambda d: Dataset.sample_from_datasets([d, indexed(300)], [3, 1]),
        "mix until one ends": lambda d: Dataset.sample_from_datasets(
            [d, stream(900)], [3, 1], seed=2, stop_on_empty_dataset=True
        ),
    }
    over_both = {"buffer of 100", "scan of a list", "rare bucket", "long choice", "long mix"}
    for name, apply in applied.items():
        for make in (indexed, stream) if name in over_both else (stream,):
            yield f"{name}/{make.__name__}", Case(lambda _, f=apply, make=make: f(make()))
    for name, inner in INNERS.items():
        yield f"flat_map of {name}", Case(lambda _, f=inner: stream(15).flat_map(f))
        for make in (indexed, stream):
            yield (
                f"interleave of {name}/{make.__name__}",
                Case(lambda _, f=inner, make=make: make(15).interleave(f, 4, 3)),
            )
    builds = {
        "buffer over 1,024": lambda _: Dataset.range(8000).filter(bool).shuffle(1100).batch(50),
        "scan far into a stream": lambda _: running_total(list)(stream(2400)),
        "bucket far into a stream": lambda _: applied["rare bucket"](stream(3000)),
        "repeat far into a stream": lambda _: (
            stream().repeat(2).concatenate(indexed(150)).batch(25)
        ),
        "buffer inside flat_map": lambda _: Dataset.range(1).flat_map(lambda _: stream()),
        "buffer inside interleave": lambda _: Dataset.range(2).interleave(lambda _: stream(), 2),
        "buffer after interleave": lambda _: indexed(17).interleave(long_run, 4).shuffle(30),
        "interleave far into a stream": lambda _: (
            stream(3000).filter(lambda x: x % 100 == 0).map(lambda x: x // 300).interleave(long_run)
        ),
        "interleave inside interleave": lambda _: indexed(5).interleave(
            lambda x: Dataset.range(x, x + 3).interleave(long_run, 2), 3
        ),
    }
    for name, build in builds.items():
        yield name, Case(build)
    yield "edges/indexed", Case(lambda _: indexed(30).batch(4), edges=True)
    yield "edges/stream", Case(lambda _: stream(30).batch(4), edges=True)


# Ranks


def rank_cases():
    # No count of elements divides by any of the world sizes.
    builds = {
        "indexed": lambda _: indexed(403).batch(4),
        "stream": lambda _: stream(1805).batch(3).map(np.negative).skip(2, allow_reshuffled=True),
        "files": lambda f: source(f, FEW, "jsonl").shuffle(10).batch(8),
    }
    others = ((0, 1, "drop"), (0, 2, "drop"), (1, 2, "keep"), (4, 5, "keep"))
    for name, build in builds.items():
        for rank, size in [(0, 2), (1, 3), (7, 8)]:
            for remainder in ["drop", "keep"]:
                yield (
                    f"{name}/rank {rank} of {size}/{remainder}",
                    Case(build, (rank, size, remainder), others * (size == 3), edges=size == 2),
                )


def lane_cases():
    others = ((0, 2, "keep"), (2, 3, "keep"), (4, 5, "pad"))
    for suffix in [*SOURCES, "jsonl.gz"]:
        stems = EIGHT if suffix in ("txt", "tar") else FEW
        read = partial(source, stems=stems, suffix=suffix)
        yield f"{suffix}/blocks", Case(lambda f, read=read: read(f).shuffle_blocks(3))
        yield f"{suffix}/lanes", Case(lambda f, read=read: read(f).repeat(2).lanes(6))
        yield f"{suffix}/both", Case(lambda f, read=read: read(f).shuffle_blocks().lanes(2))
    builds = {
        "buffer": lambda _: stream().shuffle(30).batch(3),
        "sampled": lambda _: Dataset.sample_from_datasets([stream(), indexed(300)], [3, 1]),
        "indexed mixture": lambda _: Dataset.sample_from_datasets([indexed(), indexed(300)]),
        "interleave": lambda _: indexed(15).interleave(long_run, 2).enumerate(),
        "least pieces": lambda f: source(f, NINE, "txt").shuffle_blocks().batch(20),
    }
    for name, build in builds.items():
        count = 600 if name == "least pieces" else 6
        yield (
            name,
            Case(lambda f, b=build, n=count: b(f).lanes(n), other_shares=others * (count == 6)),
        )
    yield "rank 1 of 3", Case(lambda _: stream().lanes(6), (1, 3, "keep"), edges=True)
    yield "padded", Case(lambda _: stream().repeat().lanes(6).take(100), (2, 3, "pad"), edges=True)


CASES = {
    "files.json": dict(file_cases()),
    "ops.json": dict(op_cases()),
    "ranks.json": dict(rank_cases()),
    "lanes.json": dict(lane_cases()),
}
