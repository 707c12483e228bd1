"""`parse_example` beside TensorFlow's own parser, and TFRecord files as TensorFlow compresses them."""

import pickle
import random
import zlib
from functools import partial

import numpy as np
import pytest

from mploader import Dataset, Feature, Ragged, SourceError, parse_example
from mploader.sources.formats.example import parse, shared_layout
from mploader.sources.formats.example import vectorised as lockstep
from support import exact, plain, python, read

WITH_TENSORFLOW = """
import pickle, random, sys
import tensorflow as tf
from mploader import parse_example

rng, records = random.Random(0), []
for _ in range(200):
    example = tf.train.Example()
    feature = example.features.feature
    feature["a name of many letters"].float_list.value[:] = [rng.random() for _ in range(40)]
    some = range(rng.randrange(4))
    feature["ids"].int64_list.value[:] = [rng.randrange(-2**63, 2**63) >> rng.randrange(64) for _ in some]
    feature["tags"].bytes_list.value[:] = [rng.randbytes(rng.choice([0, 3, 300])) for _ in some]
    if rng.random() < 0.8:
        feature["label"].int64_list.value[:] = [rng.randrange(9)]
    records.append(example.SerializeToString())
schema = {
    "a name of many letters": tf.io.FixedLenFeature([5, 8], tf.float32),
    "label": tf.io.FixedLenFeature([], tf.int64, -1),
    "absent": tf.io.FixedLenFeature([2], tf.string, ["x", "y"]),
    "ids": tf.io.VarLenFeature(tf.int64),
    "tags": tf.io.VarLenFeature(tf.string),
}
ours = parse_example(records, schema)
for name, theirs in tf.io.parse_example(records, schema).items():
    if isinstance(theirs, tf.SparseTensor):
        assert tf.RaggedTensor.from_sparse(theirs).to_list() == [row.tolist() for row in ours[name].rows()]
    else:
        assert theirs.numpy().dtype == ours[name].dtype and theirs.numpy().tolist() == ours[name].tolist()
for kind in ("", "GZIP", "ZLIB"):
    with tf.io.TFRecordWriter(f"{sys.argv[1]}/data{kind}", kind) as writer:
        for record in records:
            writer.write(record)
with open(f"{sys.argv[1]}/records", "wb") as file:
    pickle.dump(records, file)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    python("-c", WITH_TENSORFLOW, folder)
    return folder, pickle.loads((folder / "records").read_bytes())


def outcome(records, schema=None):
    try:
        return exact(parse_example(records, schema))
    except SourceError as error:
        return str(error)


def test_files_and_batches_are_read_as_tensorflow_reads_them(written, monkeypatch):
    folder, records = written
    for kind in ("", "GZIP", "ZLIB"):
        assert list(Dataset.from_tfrecord(folder / f"data{kind}", compression=kind)) == records
    with pytest.raises(SourceError, match='compression="zlib"'):
        list(Dataset.from_tfrecord(folder / "dataZLIB"))
    (folder / "cut.zlib").write_bytes((folder / "dataZLIB").read_bytes()[:-3])
    with pytest.raises(SourceError, match="cut off"):
        list(Dataset.from_tfrecord(folder / "cut.zlib"))
    (folder / "two.zlib").write_bytes(zlib.compress((folder / "data").read_bytes()) * 2)
    assert list(Dataset.from_tfrecord(folder / "two.zlib")) == records * 2

    fn = partial(
        parse_example, schema={"ids": Feature(np.int64, None), "label": Feature("int8", default=0)}
    )
    source = Dataset.from_tfrecord(folder / "data")
    assert exact(read(source.map(fn, batched=True), 2)) == exact(list(source.map(fn)))
    assert exact(list(source.batch(50).map(fn).unbatch())) == exact(list(source.map(fn)))

    # Damaged records take either path to the same end.
    assert lockstep.read_together(records, None).keys() == {
        "a name of many letters",
        "ids",
        "tags",
        "label",
    }
    rng, batches = random.Random(0), []
    for _ in range(400):
        batch = rng.sample(records, 9)
        record, at = bytearray(batch[4]), rng.randrange(len(batch[4]))
        record[at : at + rng.randrange(2)] = bytes([rng.choice([0, 8, 10, 18, 26, 128, 255])])
        batches.append([*batch[:4], bytes(record), *batch[5:], b""])
    together = list(map(outcome, batches))
    monkeypatch.setattr(parse, "_LEAST_TOGETHER", 99)
    assert together == list(map(outcome, batches))


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, body):
    return bytes([number << 3 | 2]) + varint(len(body)) + body


def example(feature):
    return field(1, field(1, field(1, b"k") + field(2, feature)))


ONE, TEXT = field(3, field(1, b"\x01")), field(1, field(1, "é".encode()))


def of_one_layout(rng):
    """A record, and its values."""
    values = {
        "x": [rng.randrange(99) / 4],
        "größe": [rng.randrange(-99, 99) / 8 for _ in range(33)],
        "ids": [rng.randrange(128), rng.randrange(128, 1 << 14), -rng.randrange(1, 1 << 63)],
        "tags": [rng.randbytes(2) + b"\0", b"", rng.randbytes(1)],
    }
    features = {
        name: field(2, field(1, np.array(values[name], "<f4").tobytes())) for name in ("x", "größe")
    }
    features["ids"] = field(3, field(1, b"".join(map(varint, values["ids"]))))
    features["tags"] = field(1, b"".join(field(1, tag) for tag in values["tags"]))
    for kind, name in enumerate(["no text", "no floats", "no integers"], 1):
        features[name], values[name] = field(kind, b""), []
    entries = [field(1, name.encode()) + field(2, body) for name, body in features.items()]
    return field(1, b"".join(field(1, entry) for entry in entries)), values


def test_records_of_one_layout_are_read_as_they_are_one_by_one():
    rng = random.Random(0)
    records, values = zip(*(of_one_layout(rng) for _ in range(20)), strict=True)
    assert shared_layout.read_alike(records, None).keys() == values[0].keys()
    for name, found in parse_example(records).items():
        assert plain(found.rows()) == [each[name] for each in values]
        assert found.values.flags.writeable and found.values.flags.aligned

    # Every byte is changed: in one record, and in all, which then still share their layout.
    cases, schema = [], {"x": Feature("float32"), "ids": Feature("int64", 3)}
    for at in range(len(records[0])):
        for rows in ([rng.randrange(3)], range(3)):
            batch, bits = list(map(bytearray, records[:3])), rng.choice([1, 2, 8, 16, 128, 128])
            for row in rows:
                batch[row][at] ^= bits
            cases += [(list(map(bytes, batch)), each) for each in (None, schema)]
    alike = [outcome(*case) for case in cases]
    # Records that are not `bytes` are read one by one.
    assert alike == [outcome(list(map(bytearray, batch)), each) for batch, each in cases]


@pytest.mark.parametrize(
    "unknown", [field(9, b"x"), b"\x48\x05", b"\x4b\x0a\x00\x4c", b"\x4d1234", b"\x08\x01"]
)
def test_unknown_fields_are_passed_over_at_every_level(unknown):
    for record in [example(ONE) + unknown, example(unknown + ONE + unknown)]:
        assert plain(parse_example(record)) == {"k": [1]}
        assert parse_example([record] * 9, {"k": Feature(bool)})["k"].tolist() == [True] * 9


def test_a_schema_converts_fills_and_names_what_does_not_fit():
    assert exact(parse_example(example(TEXT), {"k": Feature(str)})) == exact({"k": "é"})
    filled = parse_example(
        [example(ONE), b"", example(b"")], {"k": Feature("int16", None, [7, 8])}
    )["k"]
    assert type(filled) is Ragged and plain(filled.rows()) == [[1], [7, 8], [7, 8]]
    for feature, message in [
        (Feature(float), "holds integers in record 0 of the batch, and the schema asks for floats"),
        (Feature(int, 2), r"1 value\(s\) in record 0.*shape=None"),
        (Feature(int), "record 1 of the batch has no feature 'k'; give it a default"),
    ]:
        with pytest.raises(SourceError, match=message):
            parse_example([example(ONE), b""], {"k": feature})
    with pytest.raises(SourceError, match="value 127, which does not fit bool"):
        parse_example(example(field(3, field(1, b"\x7f"))), {"k": Feature(bool)})
    with pytest.raises(ValueError, match="the default"):
        Feature(int, 3, [1, 2])
    with pytest.raises(TypeError, match="needs bytes"):
        parse_example("text")
