"""`from_hub` gives the rows of `datasets.load_dataset`, or an error that says what to do."""

import gzip
import io
import json
import tarfile

import pyarrow as pa
import pytest

from compatibility.inputs import mds_files
from mploader import CheckpointError, Dataset, SourceError
from mploader.sources.hub import json_array
from support import plain
from support.hub import card, jsonl, parquet
from support.ranks import on_rank


def arrow(columns):
    table = pa.table(columns)
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 2)
    return sink.getvalue()


def tar(members):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def configured(**options):
    return card(configs=[{"config_name": "default", "data_files": "data/*", **options}])


FEATURES = [
    {"name": "id", "dtype": "string"},
    {"name": "score", "dtype": "float32"},
    {"name": "label", "dtype": {"class_label": {"names": {"0": "bad", "1": "good"}}}},
]
META = {"name": "meta", "struct": [{"name": n, "dtype": "int64"} for n in "ab"]}
TWO_CONFIGS = [
    {"config_name": "small", "data_dir": "small"},
    {
        "config_name": "large",
        "default": True,
        "data_files": [
            {"split": "train", "path": ["b/*.parquet", "a/*.parquet"]},
            {"split": "held_out", "path": "small/test*"},
        ],
    },
]
WITH_CONFIGS = {
    "README.md": card(configs=TWO_CONFIGS),
    **{f"{name}.parquet": parquet({"n": [n]}) for n, name in enumerate(["a/1", "a/0", "b/é #1"])},
    **{f"small/{name}.parquet": parquet({"n": [len(name)]}) for name in ["train", "test"]},
}
ALIKE = {
    "shards": {
        f"data/{split}-0000{n}-of-00002.parquet": parquet({"s": [split, None], "l": [[n], []]})
        for split in ("train", "test")
        for n in range(2)
    },
    "hive": {f"train/day={n}/0.parquet": parquet({"n": [n]}) for n in range(2)}
    | {"train/notes.txt": "x", "train/.hidden.parquet": "x", "test/0.parquet": parquet({"n": [9]})},
    "filters": {
        "README.md": configured(columns=["n"], filters=[["n", ">", 1]], license="mit"),
        "data/0.parquet": parquet({"n": [1, 2, 3], "m": [4, 5, 6]}),
    },
    "cast": {
        "README.md": card(dataset_info={"features": FEATURES}),
        "train.parquet": parquet({"id": [7], "score": [2], "label": [1]}),
    },
    "arrow": {"train.arrow": arrow({"n": [1, 2, 3], "s": ["a", None, "c"]})},
    "jsonl": {
        "train-0.jsonl": jsonl([{"a": 1, "b": "x"}, {"a": 2.5, "c": [1]}]),
        "train-1.jsonl.gz": gzip.compress(jsonl([{"c": [], "a": 3}]).encode()),
    },
    "declared": {
        "README.md": configured(features=[*FEATURES, META]),
        "data/0.jsonl": jsonl([{"id": 7, "score": 0.1, "label": "good", "meta": {"b": 1, "a": 2}}]),
    },
    "array": {"data.json": json.dumps([{"q": "é ]", "a": [1]}, {"q": "},"}], indent=2)},
    "csv": {
        "train-0.csv": 'n,x,ok,text\n1,0.5,True,"a,\nb"\n2,NA,False,\n,,,\n',
        "train-1.csv": "text,n,x,ok\nc,3,2,true\n",
    },
    "unnamed": {"train.tsv": "\ta\ta\n0\tx\t1\n1\ty\t2\n"},
    "dialect": {
        "README.md": configured(sep=";", names=["a", "b"], skiprows=1, quoting=3, na_values=["-"]),
        "data/0.csv": 'A title\n"x;1\n-;2\n',
    },
    "labels": {
        "README.md": configured(features=FEATURES),
        "data/0.csv": "id,score,label\n007,0.1,good\n8,2,bad\n",
    },
    "text": {"train.txt": "one\r\n\ntwo\rthree"},
    "latin": {"README.md": configured(encoding="latin-1"), "data/0.txt": b"caf\xe9\n"},
    "tar": {
        "train.tar": tar(
            {
                f"{n}.{field}": content
                for n in "ab"
                for field, content in [("jpg", b"x"), ("id", b"4"), ("json", b'{"k": 1}')]
            }
        )
    },
}
CASES = {name: (files, {}) for name, files in ALIKE.items()} | {
    "test": (ALIKE["shards"], {"split": "test"}),
    "default": (WITH_CONFIGS, {}),
    "held_out": (WITH_CONFIGS, {"config": "large", "split": "held_out"}),
    "data_dir": (WITH_CONFIGS, {"config": "small"}),
}


def their_rows(hub, monkeypatch, repo, config=None, split="train"):
    import datasets

    # Its other requests go to the endpoint. These two would go to hosts of their own.
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS and hub.url == datasets.config.HF_ENDPOINT
    rows = datasets.load_dataset(repo, config, split=split)
    if "jpg" in rows.features:
        rows = rows.cast_column("jpg", datasets.Image(decode=False))
    return rows.to_list()


@pytest.mark.parametrize("name", CASES)
def test_rows_are_those_of_load_dataset(name, hub, monkeypatch):
    files, options = CASES[name]
    commit = hub.commit(repo := f"rows/{name}", files)
    ours = plain(list(iter(Dataset.from_hub(repo, **options))))
    theirs = their_rows(hub, monkeypatch, repo, **options)
    if name == "tar":  # Theirs is the path of a download.
        theirs = [row | {"__url__": f"hf://datasets/{repo}@{commit}/train.tar"} for row in theirs]
    assert ours == theirs and ours
    assert [[*map(type, row.values())] for row in ours] == [
        [type(other[key]) for key in row] for row, other in zip(ours, theirs)
    ]


@pytest.mark.parametrize("name", ["shards", "arrow", "jsonl", "array", "csv", "text", "tar"])
def test_columns(name, hub):
    hub.commit(repo := f"columns/{name}", ALIKE[name])
    whole = plain(list(iter(Dataset.from_hub(repo))))
    key = next(iter(whole[0]))
    chosen = Dataset.from_hub(repo, columns=[key.upper()])
    assert plain(list(iter(chosen))) == [{key.upper(): row[key]} for row in whole]
    with pytest.raises(SourceError, match="nonesuch"):
        list(iter(Dataset.from_hub(repo, columns=["nonesuch"])))


def test_a_delimiter_at_the_end_of_each_row_shifts_no_column(hub):
    hub.commit("rows/trailing", {"train.csv": "a,b\n1,2.5,\n3,4,\n"})
    assert list(Dataset.from_hub("rows/trailing")) == [{"a": 1, "b": 2.5}, {"a": 3, "b": 4.0}]


@pytest.mark.parametrize("repo", ["org/web/en", "./saved"])
def test_a_path_is_not_a_name(repo):
    with pytest.raises(ValueError, match="from_arrow"):
        Dataset.from_hub(repo)


def test_a_state_of_another_split_says_so(hub):
    hub.commit("rows/splits", ALIKE["shards"])
    state = on_rank(Dataset.from_hub("rows/splits"), 0, 1, limit=1)[1]
    with pytest.raises(CheckpointError, match=r"split train.*split test"):
        on_rank(Dataset.from_hub("rows/splits", split="test"), 0, 1, state=state)


def test_a_json_array_is_read_in_pieces_and_by_index(hub, monkeypatch):
    monkeypatch.setattr(json_array, "_PIECE_BYTES", 7)
    rows = [{"n": n, "text": 'é\\"]' * (n % 5)} for n in range(50)]
    text = json.dumps(rows, ensure_ascii=False)
    hub.commit("rows/pieces", {"train.json": text, "test.json": text[:-9]})
    dataset = Dataset.from_hub("rows/pieces")
    assert list(dataset) == rows == sorted(dataset.shuffle(), key=lambda row: row["n"])
    with pytest.raises(SourceError, match=r"item 50.*cut off"):
        list(iter(Dataset.from_hub("rows/pieces", split="test")))


def test_mds_shards_are_left_to_from_mds(hub):
    hub.commit("rows/mds", {f"train/{n}": data for n, data in mds_files(is_packed=False).items()})
    with pytest.raises(SourceError, match="from_mds") as refusal:
        Dataset.from_hub("rows/mds")
    assert Dataset.from_mds(str(refusal.value).split('"')[1])[0] == {"n": 20_000, "text": "b" * 8}


def test_a_saved_dataset_is_indexed_and_resumes_at_its_commit(hub, tmp_path):
    import datasets

    def push(count):
        splits = {"train": range(count), "test": [-1]}
        splits = {name: datasets.Dataset.from_dict({"n": own}) for name, own in splits.items()}
        datasets.DatasetDict(splits).save_to_disk(tmp_path)
        paths = tmp_path.rglob("*.*")
        hub.commit("rows/saved", {str(p.relative_to(tmp_path)): p.read_bytes() for p in paths})
        return Dataset.from_hub("rows/saved").shuffle()

    steps, state = on_rank(first := push(9), 0, 1)[0], on_rank(first, 0, 1, limit=3)[1]
    assert sorted(row["n"] for row, _ in steps) == list(range(9))
    assert on_rank(push(20), 0, 1, state=state)[0] == steps[3:]


LINE = {"data/0.jsonl": '{"n": 1}\n'}
REFUSED = {
    "config": (WITH_CONFIGS, {"config": "x"}, 'no config "x".*"small", "large"'),
    "unsaid": ({"README.md": card(configs=[{"config_name": n} for n in "ab"])}, {}, '"a", "b"'),
    "split": (WITH_CONFIGS, {"split": "train[:5]"}, '"train", "held_out".*take'),
    "revision": (LINE, {"revision": "v2"}, "no revision 'v2'"),
    "script": (LINE | {"script.py": "raise SystemExit"}, {}, "ever run.*refs/convert/parquet"),
    "format": ({"train.h5": "x"}, {}, "format hdf5.*list_files"),
    "images": ({"train/cat/0.png": "x"}, {}, "from_image_folder"),
    "zip": ({"train.zip": "x"}, {}, "zip://"),
    "card": (LINE | {"README.md": "---\na: [\n---\n"}, {}, "not valid.*earlier revision"),
    "empty": ({"README.md": "Soon."}, {}, "no data files"),
    "option": (LINE | {"README.md": configured(field="rows")}, {}, "field: 'rows'.*from_source"),
    "value": ({"README.md": configured(sep="::"), "data/0.csv": "a"}, {}, "sep: '::'"),
    "mixed": (LINE | {"README.md": configured(), "data/1.csv": "a"}, {}, "others such as"),
    "types": ({"0.csv": "n\n1\n", "1.csv": "n\nx\n"}, {}, "1.csv, line 2.*'x'.*from_csv"),
    "fields": ({"0.csv": "a,b\n1,2,9\n3,4,9\n"}, {}, "more fields than its header"),
    "encoding": ({"0.csv": b"a,b\n1,caf\xe9\n"}, {}, "not in UTF-8.*encoding"),
    "headers": ({"0.csv": ",a,b\n0,1,2\n", "1.csv": ",b,a\n0,1,2\n"}, {}, "header is not"),
    **{
        f"outside{n}": ({"README.md": configured(data_files=path)}, {}, "outside the repository")
        for n, path in enumerate(["/data/0.csv", "a/../../0.csv", "memory://0.csv"])
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_with_advice(name, hub):
    files, options, message = REFUSED[name]
    hub.commit(repo := f"refused/{name}", files)
    with pytest.raises(SourceError, match=f"hf://datasets/{repo}.*{message}"):
        list(iter(Dataset.from_hub(repo, **options).ignore_errors()))
