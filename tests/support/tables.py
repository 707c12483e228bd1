"""Random Arrow tables with a column of each kind, and nulls and empty lists among their values."""

import datetime
import decimal

import pyarrow as pa

KINDS = {
    "int": (pa.int32(), lambda rng: rng.randrange(-9, 9)),
    "float": (pa.float32(), lambda rng: rng.randrange(99) / 4),
    "bool": (pa.bool_(), lambda rng: rng.random() < 0.5),
    "text": (pa.string(), lambda rng: "é" * rng.randrange(4)),
    "bytes": (pa.binary(), lambda rng: rng.randbytes(rng.randrange(3))),
    "category": (pa.dictionary(pa.int8(), pa.string()), lambda rng: rng.choice("abc")),
    "time": (pa.timestamp("ms"), lambda rng: datetime.datetime(2020, 1, rng.randint(1, 9))),
    "price": (pa.decimal128(5, 1), lambda rng: decimal.Decimal(rng.randrange(9))),
    "list": (pa.list_(pa.int64()), lambda rng: list(range(rng.randrange(4)))),
    "long": (pa.list_(pa.int16()), lambda rng: list(range(rng.randrange(200, 400)))),
    "tags": (pa.list_(pa.string()), lambda rng: ["a"] * rng.randrange(3)),
    "struct": (
        pa.struct({"a": pa.int8(), "b": pa.string()}),
        lambda rng: {"a": rng.choice([1, 2]), "b": rng.choice([None, "b"])},
    ),
}


def random_table(rng, count, names=tuple(KINDS), nulls=0.1):
    columns = {"id": pa.array(range(count), pa.int64())}
    for name in names:
        kind, draw = KINDS[name]
        columns[name] = pa.array(
            [None if rng.random() < nulls else draw(rng) for _ in range(count)], kind
        )
    return pa.table(columns)
