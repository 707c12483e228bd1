"""`from_mds`, on shards that MosaicML's writer makes, and against the values of its reader."""

import io
import json
import pickle
import shutil
from decimal import Decimal
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from mploader import CheckpointError, Dataset, Loader, SourceError
from mploader.sources.formats.mds import source
from support import mosaic
from support.server import BUCKET, Server
from support.values import exact, read, through_json

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)]
DTYPES.remove("float8")
MODES = ["RGB", "L", "RGBA", "1", "P", "I;16", "F", "CMYK"]
COUNT, COLUMNS = 90, {"n": "int", "text": "str"}
BOTH_WAYS = pytest.mark.parametrize("compression", [None, "zstd"])


def picture(rng, mode="RGB"):
    return Image.frombytes("L", (5, 3), rng.bytes(15)).convert(mode)


def in_every_encoding(n):
    rng, dtype = np.random.default_rng(n), DTYPES[n % len(DTYPES)]
    shape = [(3,), (2, 300), (1, 2, 3), (70_000,)][n % 4]
    photo = io.BytesIO()
    picture(rng).save(photo, "JPEG")
    return {
        "bytes": rng.bytes(n),
        "str": "é\0" * n,
        "int": -(2**62) + n,
        **{name: rng.uniform(0, 100) for name in DTYPES},
        "ndarray": rng.uniform(0, 100, shape).astype(dtype),
        "ndarray:int16": rng.integers(-9, 9, shape, np.int16),
        "ndarray:float32:2,3": np.asfortranarray(rng.random((2, 3), np.float32)),
        "str_int": -(10**30) - n,
        "str_float": [float("nan"), -float("inf"), 0.1][n % 3],
        "str_decimal": Decimal("1.10") * n,
        "json": [None, {"a": [1, 2.5, "é"]}, 10**25, []][n % 4],
        "jpeg": picture(rng),
        "png": picture(rng, "RGBA"),
        "pil": picture(rng, MODES[n % len(MODES)]),
        **{
            f"list[{kind}]": [picture(rng) for _ in range(n % 3)] for kind in ("pil", "jpeg", "png")
        },
        "jpeg_array": [photo.getvalue()] * (1 + n % 2),
    }


def as_ours(value):
    """Of a value of MosaicML's reader, which opens images."""
    if isinstance(value, list):
        return list(map(as_ours, value))
    if not isinstance(value, Image.Image):
        return value
    if value.format:
        return value.fp.getvalue()
    if value.mode == "1":
        return np.array(np.array(value).tolist())
    return np.array(value.convert("RGB") if value.mode == "CMYK" else value)


def rows(start=0, stop=COUNT):
    return [{"n": n, "text": "abc"[n % 3] * (20 + n % 7)} for n in range(start, stop)]


def written(folder, compression=None, samples=None, **options):
    options |= {"compression": compression, "size_limit": 1000}
    return mosaic.write(folder, COLUMNS, samples or rows(), **options)


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"])
    (folder / "index.json").write_text(json.dumps(index))


def numbers(elements):
    return [element["n"] for element in elements]


def state_after(dataset, count):
    with Loader(dataset, 0) as loader:
        elements = iter(loader)
        list(islice(elements, count))
        return through_json(loader.state_dict()), list(elements)


def resumed(dataset, state, workers=0):
    with Loader(dataset, workers) as loader:
        loader.load_state_dict(state)
        return list(iter(loader))


@pytest.mark.parametrize("compression", [None, "zstd:7", "gz", "bz2"])
def test_every_encoding_gives_the_values_of_mosaics_reader(tmp_path, compression):
    samples = list(map(in_every_encoding, range(12)))
    # A first sample that is over the limit leaves an empty shard before it.
    samples, columns = samples[3:] + samples[:3], {name: name for name in samples[0]}
    folder = mosaic.write(tmp_path, columns, samples, compression=compression, size_limit=50_000)
    ours = read(Dataset.from_mds(folder), 2 if compression is None else 0)
    assert len(Dataset.from_mds(folder)) == 12
    if compression:
        mosaic.unpack(folder)
    theirs = mosaic.LocalDataset(str(folder))
    assert theirs.shards[0].samples == 0
    expected = [{key: as_ours(value) for key, value in theirs[n].items()} for n in range(12)]
    assert exact(ours) == exact(expected)
    assert Dataset.from_mds(folder).take(1).get_single_element()["ndarray"].flags.writeable


def test_plain_shards_are_indexed_whatever_of_their_offsets_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_PAGE_SAMPLES", 4)
    monkeypatch.setattr(source, "_pages", source.Recent(lambda: 2))
    dataset = Dataset.from_mds(written(tmp_path))
    assert (len(dataset), dataset[57], dataset[-1]) == (COUNT, rows()[57], rows()[-1])
    assert list(dataset.shuffle()) == [rows()[n] for n in Dataset.range(COUNT).shuffle()]
    assert list(Dataset.from_mds(tmp_path / "index.json", ["TEXT", "n"])[1]) == ["TEXT", "n"]
    with pytest.raises(SourceError, match=r"index.json: there is no column 'x'.*\['n', 'text'\]"):
        Dataset.from_mds(tmp_path, ["x"])


@BOTH_WAYS
def test_lanes_blocks_resumes_and_traces(tmp_path, compression):
    dataset = Dataset.from_mds(written(tmp_path, compression), name="web")
    mixed = dataset.shuffle_blocks(2).lanes(3)
    whole = read(mixed, 0)
    assert whole != rows() and sorted(whole, key=lambda row: row["n"]) == rows()
    state, rest = state_after(mixed, 40)
    assert resumed(mixed, state, workers=2) == rest == whole[40:]
    counts = [shard.samples for shard in mosaic.LocalDataset(str(tmp_path)).shards]
    with Loader(mixed, 0) as loader:
        loader.skip(40)
        for (origin,), row in zip(loader.trace(20), rest, strict=False):
            shard = int(origin.file.rpartition("shard.")[2][:5])
            assert (origin.source, origin.value) == ("web", row)
            assert sum(counts[:shard]) + origin.record == row["n"]


def test_merged_indexes_and_globs_of_folders(tmp_path):
    for part, compression in enumerate([None, "gz", "zstd"]):
        written(tmp_path / f"part {part}%", compression, rows(30 * part, 30 * part + 30))
    with pytest.raises(SourceError, match=r"index.json. Name the folder .* or a glob"):
        Dataset.from_mds(tmp_path)
    assert list(Dataset.from_mds(tmp_path / "*")) == rows()
    parts = [str(path) for path in sorted(tmp_path.glob("*/index.json"))]
    mosaic.merge_index(parts, str(tmp_path))
    assert list(Dataset.from_mds(tmp_path)) == rows()
    with Server(tmp_path) as server:
        assert list(Dataset.from_mds(server.url)) == rows()


def test_plain_shards_beside_compressed_ones_change_no_order(tmp_path):
    written(tmp_path, "zstd")
    build = lambda: Dataset.from_mds(tmp_path).shuffle_blocks(2)
    state, rest = state_after(build(), 40)
    with pytest.raises(ValueError, match="call shuffle_blocks"):
        Dataset.from_mds(tmp_path).shuffle()
    for most in (2, None):
        packed = mosaic.unpack(tmp_path, most)
        assert resumed(build(), state) == rest
    for path in packed:
        path.unlink()
        assert list(Dataset.from_mds(tmp_path)) == rows()
        with pytest.raises(CheckpointError):
            resumed(build(), state)
    assert Dataset.from_mds(tmp_path)[57] == rows()[57]


@BOTH_WAYS
def test_states_and_caches_notice_changed_data(tmp_path, compression):
    folder = written(tmp_path / "a", compression, hashes=["sha1"])
    cached = lambda *columns: list(Dataset.from_mds(folder, *columns).cache(tmp_path / "cache"))
    assert cached() == cached() == rows() and len(list((tmp_path / "cache").iterdir())) == 1
    assert cached(["n"])[0] == {"n": 0}
    state, rest = state_after(Dataset.from_mds(folder), 10)
    moved = shutil.copytree(folder, tmp_path / "b")
    assert resumed(Dataset.from_mds(moved), state) == rest
    edit_index(moved, lambda shards: shards[2]["raw_data"].update(hashes={"sha1": "0"}))
    with pytest.raises(CheckpointError, match="other counts or hashes"):
        resumed(Dataset.from_mds(moved), state)
    changed = [*rows()[:-1], rows()[-1] | {"n": 7}]
    written(folder, compression, changed, hashes=["sha1"], exist_ok=True)
    assert cached() == changed
    with pytest.raises(CheckpointError):
        resumed(Dataset.from_mds(folder), state)


@BOTH_WAYS
def test_remote_shards(tmp_path, compression, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.delenv("MPLOADER_CACHE_DIR", raising=False)
    local = Dataset.from_mds(written(tmp_path / "train", compression))
    expected = list(local.shuffle_blocks())
    with Server(tmp_path) as server:
        build = lambda: Dataset.from_mds(f"s3://{BUCKET}/train/", storage_options=server.s3_options)
        assert list(build().shuffle_blocks()) == expected
        server.fault = lambda request: 403 if "list-type" in request.path else None
        assert list(build()) == rows()
        server.fault = lambda request: None if request.path.endswith("?sv=1&sig=hush") else 403
        signed = Dataset.from_mds(f"{server.url}/train?sv=1&sig=hush")
        assert list(signed.shuffle_blocks()) == expected
        next(tmp_path.glob("train/shard.00001.*")).unlink()
        with pytest.raises(SourceError, match=r"sig=\*\*\*: 1 of its \d shards are missing"):
            Dataset.from_mds(f"{server.url}/train?sv=1&sig=hush")
    archive = shutil.make_archive(tmp_path / "all", "zip", written(tmp_path / "b", compression))
    assert list(Dataset.from_mds(f"zip://::{archive}")) == rows()


def test_pickled_columns_are_refused_with_advice_that_works(tmp_path):
    mosaic.write(tmp_path, {"n": "int", "set": "pkl"}, [{"n": 1, "set": {2}}])
    for columns in (None, ["set"]):
        with pytest.raises(SourceError, match=r"'set' is pickled.* columns=\['n'\]"):
            Dataset.from_mds(tmp_path, columns)
    assert list(Dataset.from_mds(tmp_path, ["n"])) == [{"n": 1}]
    index = tmp_path / "index.json"
    index.write_text(index.read_text().replace('"pkl"', '"bytes"'))
    assert list(Dataset.from_mds(tmp_path).map(lambda row: pickle.loads(row["set"]))) == [{2}]


def test_other_compressions_are_refused_until_they_are_unpacked(tmp_path):
    written(tmp_path, "gz")
    packed = mosaic.unpack(tmp_path)
    edit_index(tmp_path, lambda shards: [shard.update(compression="br:5") for shard in shards])
    assert list(Dataset.from_mds(tmp_path)) == rows()
    packed[0].with_suffix("").unlink()
    with pytest.raises(SourceError, match=r"compressed with br:5.* Unpack it to shard.00000.mds,"):
        Dataset.from_mds(tmp_path)


def named(name):
    return lambda shards: shards[1]["raw_data"].update(basename=name)


def given(**fields):
    return lambda shards: shards[1].update(fields)


WRONG_INDEXES = [
    *[
        (named(name), "not inside its folder")
        for name in ("../a/shard.00001.mds", "/shard.00001.mds", "memory://x", "a\\b", "", ".")
    ],
    (named("./shard.00000.mds"), "lists shard.00000.mds more than once"),
    (named("gone.mds"), r"1 of its \d shards are missing, such as gone.mds"),
    (list.clear, "lists no shards"),
    (given(version=3), "of version 3"),
    (given(samples=-1), r"no index of MDS shards.*shards\[1\].samples"),
    (given(samples=10**30), "cannot hold"),
    (given(samples=0), r"00001.mds: it has \d+ samples, and index.json says 0"),
    (given(samples=5), r"00001.mds, sample 1: it has \d+ samples, and index.json says 5"),
    (given(column_sizes=[8]), "do not go together"),
    (given(column_encodings=["int", "list[str]"]), r"unknown encoding.*columns=\['n'\]"),
    (given(column_encodings=["float64", "str"]), "it has the columns .*'int'.* says .*'float64'"),
    (lambda shards: shards[1]["raw_data"].update(bytes=5000), "index.json says 5,000"),
]


def test_a_wrong_index_is_an_error_that_nothing_skips(tmp_path):
    folder = written(tmp_path / "a")
    sound = (folder / "index.json").read_text()
    for change, message in WRONG_INDEXES:
        edit_index(folder, change)
        with pytest.raises(SourceError, match=message):
            list(Dataset.from_mds(folder).ignore_errors())
        (folder / "index.json").write_text(sound)
    for text, message in [(sound[:-9], "damaged"), ("[]", "no index"), ("<html>", "HTML page")]:
        (folder / "index.json").write_text(text)
        with pytest.raises(SourceError, match=f"index.json: .*{message}"):
            Dataset.from_mds(folder)
    edit_index(packed := written(tmp_path / "b", "zstd"), given(samples=5))
    with pytest.raises(SourceError, match=r"index.json says 5"):
        list(Dataset.from_mds(packed).ignore_errors())
    with mosaic.JSONWriter(out=str(tmp_path / "c"), columns=COLUMNS) as writer:
        writer.write(rows()[0])
    with pytest.raises(SourceError, match="format 'json', not MDS; try from_jsonl"):
        Dataset.from_mds(tmp_path / "c")


def test_damage_costs_only_the_samples_that_it_touches(tmp_path):
    first, own = (shard.samples for shard in mosaic.LocalDataset(str(written(tmp_path))).shards[:2])
    path = tmp_path / "shard.00001.mds"
    sound, last = path.read_bytes(), first + own - 1
    start = int.from_bytes(sound[4:8], "little")
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0"
    for data, lost, message in [
        (sound[:-1], [last], f"sample {own}: the file is cut off"),
        (sound[:-1] + b"\xff", [last], "its 'text' is no valid str"),
        (sound[:start] + b"\xff" + sound[start + 1 :], [first], "sample 1: the sizes .* add up"),
        (sound[:8] + b"\xff" * 4 + sound[12:], [first, first + 1], "table of offsets is damaged"),
        (sound[:20], range(first, last + 1), "cut off"),
        (b"", range(first, last + 1), "cut off"),
        (bytes(len(sound)), range(first, last + 1), "does not start as an MDS shard"),
        (pointer, range(first, last + 1), "git lfs pull"),
    ]:
        path.write_bytes(data)
        with pytest.raises(SourceError, match=f"shard.00001.mds.*{message}"):
            list(Dataset.from_mds(tmp_path))
        kept = numbers(Dataset.from_mds(tmp_path).shuffle().ignore_errors())
        assert sorted(kept) == [n for n in range(COUNT) if n not in lost]


@pytest.mark.parametrize("compression", ["zstd", "gz", "bz2"])
def test_a_damaged_compressed_shard_costs_no_other(tmp_path, compression):
    first, own = (
        shard.samples
        for shard in mosaic.LocalDataset(str(written(tmp_path, compression))).shards[:2]
    )
    path = tmp_path / f"shard.00001.mds.{compression}"
    for data in (path.read_bytes()[:-20], b"no such archive", b""):
        path.write_bytes(data)
        with pytest.raises(SourceError, match=r"shard.00001.mds.\w+, sample \d") as caught:
            list(Dataset.from_mds(tmp_path))
        assert "compression=" not in str(caught.value)
        kept = numbers(Dataset.from_mds(tmp_path).ignore_errors())
        assert kept[: len(kept) - (COUNT - first - own)] == list(
            range(len(kept) - COUNT + first + own)
        )
        assert kept[first + own - COUNT :] == list(range(first + own, COUNT))
