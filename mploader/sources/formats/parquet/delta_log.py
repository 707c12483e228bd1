"""A script that asks deltalake about the table in a folder, and prints the answer as JSON.

It has a process of its own because deltalake's runtime refuses to work after a fork, whereas a dataset
may be built in a worker, and the user may have called deltalake in its parent.
"""

import json
import sys
from typing import Any

_FEATURES = {
    *("columnMapping", "deletionVectors"),  # Unless they are in use.
    *(
        "timestampNtz",
        "typeWidening",
        "typeWidening-preview",
        "v2Checkpoint",
        "vacuumProtocolCheck",
    ),
}
"""Those that leave the table's rows in plain Parquet files."""
_REWRITE = "Write its rows to a new folder of Parquet files"


def describe(folder: str) -> dict[str, Any]:
    import deltalake
    import pyarrow

    # Earlier versions do not tell of deletion vectors among the files.
    if tuple(map(int, deltalake.__version__.split(".")[:2])) < (1, 7):
        return {"trouble": "needs deltalake 1.7 or later. Run `pip install -U deltalake`"}
    table = deltalake.DeltaTable(folder)
    if unknown := sorted(set(table.protocol().reader_features or ()) - _FEATURES):
        return {"trouble": f"uses {', '.join(unknown)}, which is not supported. {_REWRITE}"}
    if table.metadata().configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        return {"trouble": f"uses column mapping, so its files have other column names. {_REWRITE}"}
    files = pyarrow.table(table.get_add_actions(flatten=False))
    if "deletion_vector" in files.schema.names and files["deletion_vector"].null_count < len(files):
        return {
            "trouble": "has deletion vectors, so its files hold rows that were deleted. Rewrite those "
            "files with `REORG TABLE ... APPLY (PURGE)`"
        }
    partitions = {}
    for name in table.metadata().partition_columns if len(files) else ():
        values = files["partition"].combine_chunks().field(name)
        partitions[name] = values.cast(pyarrow.string()).to_pylist()
    schema = pyarrow.schema(table.schema().to_arrow()).serialize().to_pybytes().hex()
    paths = files["path"].to_pylist() if len(files) else []
    return {"schema": schema, "paths": paths, "partitions": partitions}


if __name__ == "__main__":
    json.dump(describe(sys.argv[1]), sys.stdout)
