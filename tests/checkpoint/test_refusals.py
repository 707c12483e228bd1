"""What the error says when a state is from another pipeline."""

import json

import pytest

from mploader import CheckpointError, Dataset, Loader
from support import through_json

ADVICE = '. To go on after the last record read, pass on_change="continue"'


def refusal(then, now):
    state = through_json(Loader(then, 0).state_dict())
    with pytest.raises(CheckpointError) as caught:
        Loader(now, 0).load_state_dict(state)
    return str(caught.value).removesuffix(ADVICE)


def mixture(count, edit=lambda dataset: dataset.shuffle(4), edited=()):
    """Of like datasets, apart from those whose numbers are in `edited`."""
    streams = [Dataset.range(50).filter(bool).repeat() for _ in range(count)]
    inputs = [edit(each) if n in edited else each.shuffle(4) for n, each in enumerate(streams)]
    return Dataset.sample_from_datasets(inputs, name="corpus").batch(2).lanes(2)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (
            lambda d: d.shuffle(7, name="buffer"),
            "(buffer, in dataset 61 of corpus) was shuffle(size=4, reshuffle=True), "
            "and is now shuffle(size=7, reshuffle=True)",
        ),
        (
            lambda d: d.filter(abs).shuffle(4),
            "(filter(abs), in dataset 61 of corpus) is new: filter()",
        ),
        (lambda d: d, "in dataset 61 of corpus) was shuffle(size=4, reshuffle=True), and is gone"),
    ],
)
def test_it_names_the_one_op_that_differs_among_hundreds(edit, said):
    text = refusal(mixture(100), mixture(100, edit, [61]))
    assert text.endswith(said) and ";" not in text and "file" not in text


def test_like_changes_are_named_once_and_a_long_outline_stays_small():
    text = refusal(mixture(100), mixture(100, lambda d: d.shuffle(7), range(100)))
    assert "dataset 0 of corpus" in text and "99 more" in text and len(text) < 250
    assert len(json.dumps(Loader(mixture(100), 0).state_dict())) < 1200


def test_it_speaks_of_files_only_if_they_have_changed(tmp_path):
    def build(length=8):
        lines = Dataset.from_text(tmp_path / "*.txt", name="web").shuffle_blocks(1)
        return lines.map(list).pack(length).lanes(2)

    (tmp_path / "a.txt").write_text("a\n" * 600), (tmp_path / "b.txt").write_text("b\n")
    then = build()
    text = refusal(then, build(16))
    assert "length=8" in text and "length=16" in text and "file" not in text
    (tmp_path / "a.txt").rename(tmp_path / "c.txt")
    assert "has 2 file(s) of 1,202 bytes as before, but in another order" in refusal(then, build())
    (tmp_path / "d.txt").write_text("d\n")
    text = refusal(then, build())
    assert "(web) from_text had 2 file(s) of 1,202 bytes, and now has 3 file(s) of 1,204" in text
    assert "range" not in text


def test_the_same_holds_for_an_inner_dataset(tmp_path):
    def refusal_at_next(size):
        with pytest.raises(CheckpointError) as caught:
            (loader := Loader(build(size), 0)).load_state_dict(state)
            next(iter(loader))
        return str(caught.value)

    def build(size):
        return Dataset.range(1).flat_map(lambda _: Dataset.from_text(tmp_path / "a").batch(size))

    (tmp_path / "a").write_text("a\n" * 9)
    next(iter(saver := Loader(build(2), 0)))
    state = saver.state_dict()
    assert "its ops, or their lengths, were not" in refusal_at_next(3)
    (tmp_path / "a").write_text("a\n" * 10)
    assert "data has changed" in refusal_at_next(2)


LONG_OUTLINE_OF_FORMAT_2 = {
    "format": 2,
    "fingerprint": "9e5af80e1ecc3414",
    "outline": (
        "range(start=0, step=1, count=999) > skip(start=1) > skip(start=1) > skip(start=1) > "
        "skip(start=1) > skip(start=1) > skip(start=1) > skip(start=1) > skip(start=1) > "
        "skip(start=1) > skip(start=1) > skip ... start=1) > skip(start=1) > skip(start=1) > "
        "skip(start=1) > skip(start=1) > skip(start=1) > skip(start=1) > skip(start=1) > "
        "skip(start=1) > skip(start=1) > skip(start=1) > skip(start=1) > skip(start=1)"
    ),
    "seed": "0",
    "epoch": 0,
    "position": [None, [], "c0a" + "28a" * 40],
    "checksum": "efec5a852d228468",
}


def skips(edited):
    dataset = Dataset.range(999)
    for index in range(40):
        dataset = dataset.skip(2 if index == edited else 1)
    return dataset


@pytest.mark.parametrize(
    ("edited", "said"),
    [
        (1, "op 3 was skip(start=1), and is now skip(start=2)"),
        (20, "op 22 was skip(start=1), and is now skip(start=2)"),
        (39, "op 41 was skip(start=1), and is now skip(start=2)"),
    ],
)
def test_an_old_state_that_lacks_the_middle_of_its_outline_still_tells(edited, said):
    with pytest.raises(CheckpointError) as caught:
        Loader(skips(edited), 0).load_state_dict(LONG_OUTLINE_OF_FORMAT_2)
    assert str(caught.value).endswith(f"pipeline: {said}")


ROWS = Dataset.from_source([[1], [2, 2]])


def buckets(**options):
    return ROWS.bucket_by_sequence_length(len, [2, 4], [1, 2, 3], **options)


@pytest.mark.parametrize(
    ("then", "now", "said"),
    [
        (
            ROWS.padded_batch(2),
            ROWS.padded_batch(2, {"a": (3,)}, {"a": -1}),
            "op 2 was padded_batch(size=2), and is now "
            "padded_batch(size=2, padded_shapes={'a': (3,)}, padding_values={'a': -1})",
        ),
        (
            buckets(no_padding=True),
            buckets(padding_values=7, pad_to_bucket_boundary=True, drop_remainder=True),
            "op 3 was bucket batches(sizes=(1, 2, 3), no_padding=True), and is now bucket batches("
            "sizes=(1, 2, 3), padding_values=7, pad_to_bucket_boundary=True, drop_remainder=True)",
        ),
        (
            ROWS.batch_by_size(len, 4, padding_values=7),
            ROWS.batch_by_size(len, 4, padding_values=7, broadcast=True).take(1),
            "op 4 is new: take(stop=1)",
        ),
    ],
)
def test_padding_is_shown_as_the_arguments_that_set_it(then, now, said):
    assert refusal(then, now) == f"the state is from a different pipeline: {said}"
