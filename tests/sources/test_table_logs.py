"""Delta tables give their current rows, and tables whose logs we cannot follow are refused."""

import datetime
import json
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mploader import Dataset, SourceError
from support import plain, python, read, script
from support.server import Server

WRITE = """
    import datetime, sys
    import pyarrow as pa
    from deltalake import DeltaTable, write_deltalake
    from mploader import Dataset, Loader

    def write(ids, code, day, **more):
        count = len(ids)
        table = pa.table({"id": ids, "code": [code] * count, "day": [day] * count} | more)
        options = {"mode": "append", "schema_mode": "merge", "partition_by": ["code", "day"]}
        write_deltalake(sys.argv[1], table, **options)

    write([1, 2, 3], "7", datetime.date(2020, 1, 1))
    write([4], "a b/%é", datetime.date(2020, 1, 2))
    DeltaTable(sys.argv[1]).create_checkpoint()
    DeltaTable(sys.argv[1]).delete("id = 2")
    write([5], "7", datetime.date(2020, 1, 2), new=[9])
    # In a fork of this process, deltalake itself would refuse to work.
    inner = Dataset.from_source([sys.argv[1]]).flat_map(Dataset.from_parquet)
    print(sorted(int(row["id"]) for row in Loader(inner, 1, start_method="fork")))
"""
FIRST, SECOND = datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)
ROWS = [
    {"id": 1, "code": "7", "day": FIRST, "new": None},
    {"id": 3, "code": "7", "day": FIRST, "new": None},
    {"id": 5, "code": "7", "day": SECOND, "new": 9},
    {"id": 4, "code": "a b/%é", "day": SECOND, "new": None},
]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("lake") / "t"
    code = script(tmp_path_factory.mktemp("script"), WRITE)
    assert python(code, path).stdout.strip() == "[1, 3, 4, 5]"
    return path


def ids(*arguments, **options):
    return sorted(int(row["id"]) for row in Dataset.from_parquet(*arguments, **options))


def test_a_delta_table_gives_its_current_rows_in_its_own_types(table):
    assert plain(read(Dataset.from_parquet(table), 1)) == ROWS
    rows = Dataset.from_parquet(table, filters=[("day", "=", FIRST)], fill_nulls={"new": 0})
    assert plain(list(rows)) == [row | {"new": 0} for row in ROWS[:2]] and len(rows) == 2
    assert "deltalake" not in sys.modules


def test_globs_and_folders_follow_the_log_and_files_that_are_named_do_not(table):
    assert ids(f"{table}/**/*.parquet") == ids(table.parent) == [1, 3, 4, 5]
    assert ids(sorted(table.glob("code=7/*"))) == [1, 3, 5]
    dropped_too = [1, 1, 2, 3, 3, 4, 5]
    assert ids(list(table.glob("code=*/*/*"))) == ids(table, all_files=True) == dropped_too


def test_a_remote_log_is_read_from_its_checkpoint_on(table):
    requests = []
    with Server(table.parent, fault=lambda handler: requests.append(handler.requestline)) as server:
        assert plain(list(Dataset.from_parquet(f"{server.url}/t/"))) == ROWS
        asked = [line for line in requests if line.startswith("GET")]
        assert f"{0:020}.json" not in str(asked) and f"{3:020}.json" in str(asked)
        assert ids("s3://bucket/t/*/*/*", storage_options=server.s3_options) == [1, 3, 4, 5]


def test_a_partition_on_a_web_server_follows_the_log(table):
    with Server(table.parent) as server:
        for pattern in ("code%3D7/", "code=7/", "code%3D7/*/*", "code=*/day=*01/*"):
            assert ids(f"{server.url}/t/{pattern}", filters=[("id", "<", 4)]) == [1, 3]


def test_the_recipe_for_an_earlier_version_gives_the_rows_of_the_table(tmp_path):
    code = """
        from datetime import date, datetime, timezone
        import pyarrow as pa
        from deltalake import DeltaTable, write_deltalake
        from mploader import Dataset

        time = datetime(2024, 1, 2, 3, 4, 5, 6)
        keys = {"zip": ["10001", None], "text": ["a b/%é", "="], "day": [date(2024, 1, 2)] * 2}
        keys |= {"n": [1, 2], "is": [True, False], "local": [time] * 2}
        keys |= {"utc": [time.replace(tzinfo=timezone.utc)] * 2}
        write_deltalake("t", pa.table(keys | {"id": [1, 2]}), partition_by=list(keys))
        table = DeltaTable("t", version=0)
        schema = pa.schema(table.schema().to_arrow())
        types = {name: schema.field(name).type for name in table.metadata().partition_columns}
        for rows in ("t", None), (sorted(table.file_uris()), types):
            print([sorted(row.items()) for row in Dataset.from_parquet(rows[0], partitioning=rows[1])])
    """
    whole, listed = python(script(tmp_path, code), cwd=tmp_path).stdout.splitlines()
    assert whole == listed and "'10001'" in listed


def commit(table, *actions):
    log = table / "_delta_log"
    version = max(int(file.stem) for file in log.glob("*.json")) + 1
    (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def last(table, kind):
    files = sorted(table.glob("_delta_log/*.json"))
    actions = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [action[kind] for action in actions if kind in action][-1]


def with_features(*names):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": names, "writerFeatures": names}}


def add_deletion_vector(table):
    commit(table, with_features("deletionVectors"))
    assert ids(table) == [1, 3, 4, 5]  # The feature alone does no harm.
    add = last(table, "add")
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1}
    vector |= {"sizeInBytes": 34, "cardinality": 1}
    removal = {"path": add["path"], "dataChange": True}
    commit(table, {"remove": removal}, {"add": add | {"deletionVector": vector}})


def map_columns(table):
    about = last(table, "metaData")
    schema = json.loads(about["schemaString"])
    for number, field in enumerate(schema["fields"], 1):
        field["metadata"] = {
            "delta.columnMapping.id": number,
            "delta.columnMapping.physicalName": field["name"],
        }
    settings = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "4"}
    about |= {"configuration": settings, "schemaString": json.dumps(schema)}
    commit(table, with_features("columnMapping"), {"metaData": about})


CHANGES = {
    "deletion vectors": add_deletion_vector,
    "column mapping": map_columns,
    "as a clone does": lambda t: commit(t, {"add": last(t, "add") | {"path": f"file://{t}/a"}}),
    "cannot be read by deltalake": lambda t: commit(t, {"add": "nonsense"}),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_table_that_is_more_than_plain_files_is_refused(message, table, tmp_path):
    table = shutil.copytree(table, tmp_path / "t")
    CHANGES[message](table)
    with pytest.raises(SourceError, match=f"Delta table.*{message}.*all_files=True"):
        Dataset.from_parquet(table)
    assert len(ids(table, all_files=True)) == 7


def test_a_missing_file_or_library_is_an_error(table, tmp_path, monkeypatch):
    table = shutil.copytree(table, tmp_path / "t")
    next(table.glob("code=7/day=2020-01-02/*")).unlink()
    with pytest.raises(SourceError, match=r"day=2020-01-02.*FileNotFoundError"):
        Dataset.from_parquet(table)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(SourceError, match="pip install deltalake"):
        Dataset.from_parquet(table)


@pytest.mark.parametrize(
    ("kind", "note"),
    [("Iceberg", "metadata/00001-ab.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_iceberg_and_hudi_tables_are_refused(kind, note, tmp_path):
    pq.write_to_dataset(pa.table({"id": [1], "k": [2]}), tmp_path / "data", ["k"])
    assert ids(tmp_path) == [1]
    (tmp_path / note).parent.mkdir()
    (tmp_path / note).write_text("{}")
    for paths in [
        tmp_path,
        f"{tmp_path}/*/*/*.parquet",
        *[tmp_path / "data"] * (kind == "Iceberg"),
    ]:
        with pytest.raises(SourceError, match=f"{kind} table.*current files.*all_files=True"):
            Dataset.from_parquet(paths)
        assert ids(paths, all_files=True) == [1]
    assert ids(list(tmp_path.glob("data/*/*"))) == [1]
