"""Padding and separators go by the role of a field, and no example is cut unasked."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from scipy.sparse import coo_array

from mploader import Dataset, ElementError, Loader
from support import exact, plain, read

MODES = ["next_fit", "best_fit", "concatenate"]
DESCRIBING = ["attention_mask", "assistant_masks", "lossWeight", "position_ids", "token_type_ids"]
CHAT = {"input_ids": [1, 2, 3, 4, 5, 6], "labels": [-100] * 4 + [5, 6]}


def size(row):
    return len(row["input_ids"])


PADDING_OPS = {
    "padded_batch": lambda d, **options: d.padded_batch(2, **options),
    "buckets": lambda d, **options: d.bucket_by_sequence_length(size, [9], [2, 2], **options),
    "batch_by_size": lambda d, **options: d.batch_by_size(size, 9, **options),
} | {mode: lambda d, mode=mode, **options: d.pack(5, mode=mode, **options) for mode in MODES}


def fives(names, form=list):
    """Two elements, which each of those ops pads in one or two places."""
    return Dataset.from_source([{name: form([5] * n) for name in names} for n in (3, 1)])


def padding_in(dataset, names):
    (batch,) = dataset
    return {name: set(np.ravel(batch[name].tolist()).tolist()) - {5} for name in names}


def packed(rows, length, **options):
    made = Dataset.from_source(rows).pack(length, **options)
    return [{key: row[key].tolist() for key in rows[0]} for row in made]


@pytest.mark.parametrize("form", [list, lambda x: np.array(x, np.uint8), torch.ByteTensor])
@pytest.mark.parametrize("op", PADDING_OPS.values(), ids=PADDING_OPS)
def test_every_op_pads_by_role(op, form):
    names = ["input_ids", "labels", "chosen_labels", *DESCRIBING]
    by_role = {"labels": {-100}, "chosen_labels": {-100}} | {name: {0} for name in DESCRIBING}
    for options, expected in [
        ({}, {"input_ids": {0}}),
        ({"padding_values": 7}, {"input_ids": {7}}),
        ({"padding_values": {"input_ids": 7}}, {"input_ids": {7}}),
        (
            {"padding_values": {"labels": -1, "attention_mask": 1}},
            {"input_ids": {0}, "labels": {-1}, "attention_mask": {1}},
        ),
    ]:
        assert padding_in(op(fives(names, form), **options), names) == by_role | expected


@pytest.mark.parametrize("op", PADDING_OPS.values(), ids=PADDING_OPS)
def test_a_lone_token_id_is_refused_for_a_field_of_no_known_role(op):
    names = ["input_ids", "tags"]
    rows = fives(names)
    with pytest.raises(ElementError, match=r"padding_values=7 .*'tags'.*broadcast=True"):
        list(op(rows, padding_values=7))
    for options, expected in [
        ({"padding_values": {"input_ids": 7, "tags": 0}}, [{7}, {0}]),
        ({"padding_values": 7, "broadcast": True}, [{7}, {7}]),
        ({"padding_values": -1}, [{-1}, {-1}]),
    ]:
        assert list(padding_in(op(rows, **options), names).values()) == expected
    state = Loader(op(rows, padding_values=7), 0).state_dict()
    Loader(op(rows, padding_values=7, broadcast=True), 0).load_state_dict(state)


def test_fields_that_need_no_padding_are_left_alone():
    rows = [
        {"input_ids": [5] * n, "pixels": [0.5, 1], "label": np.uint8(n), "labels": [True, False]}
        for n in (1, 2)
    ]
    (batch,) = Dataset.from_source(rows).padded_batch(2, padding_values=7)
    assert plain(batch["input_ids"]) == [[5, 7], [5, 5]]
    assert [batch[name].dtype for name in ("pixels", "label", "labels")] == [float, np.uint8, bool]


def test_roles_reach_into_structures():
    Example = namedtuple("Example", ["tokens", "mask", "labels"])
    rows = Dataset.from_source([[5], [5, 5]]).map(
        lambda x: {"chosen": Example(x, x, x), "labels": {"ner": x, "words": ["a"] * len(x)}}
    )
    (batch,) = rows.padded_batch(2, padding_values={"chosen": 7})
    assert [field[0, 1] for field in batch["chosen"]] == [7, 0, -100]
    assert [field[0, 1] for field in batch["labels"].values()] == [-100, ""]


def test_unsigned_labels_have_one_signed_dtype_in_all_batches_and_in_the_spec():
    rows = Dataset.from_source([{"labels": np.full(n, 65535, np.uint16)} for n in (2, 2, 1, 2)])
    even, uneven = (batch["labels"] for batch in rows.padded_batch(2))
    assert even.dtype == uneven.dtype == rows.padded_batch(2).element_spec["labels"].dtype == "i4"
    assert uneven.tolist() == [[65535, -100], [65535, 65535]]


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (lambda n: np.ones(n, bool), "-100 does not fit"),
        (lambda n: torch.ones(n, dtype=torch.bool), "-100 does not fit"),
        (lambda n: np.full(n, 2**63, np.uint64), "uint64"),
        (lambda n: coo_array(np.ones((n, 2))), "sparse"),
    ],
)
def test_labels_that_cannot_hold_the_padding_are_refused(form, words):
    rows = Dataset.from_source([{"labels": form(n)} for n in (1, 2)])
    with pytest.raises(ElementError, match=f"{words}.*dict"):
        list(rows.padded_batch(2))
    assert len(list(rows.padded_batch(2, padding_values={"labels": 0}))) == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("separator", [99, {"input_ids": 99}])
def test_a_separator_is_what_its_field_needs_and_keeps_all_aligned(mode, separator):
    names = ["input_ids", "labels", "loss_mask", "weights", "position_ids", "token_type_ids"]
    rows = [
        dict(zip(names, [[5, 6], [-100, 6], [0, 1], [0.0, 0.5], [0, 1], [0, 1]], strict=True)),
        dict(zip(names, [[7], [-100], [0], [0.0], [0], [0]], strict=True)),
    ]
    assert packed(rows, 6, mode=mode, separator=separator) == [
        {
            "input_ids": [5, 6, 99, 7, 99, 0],
            "labels": [-100, 6, 99, -100, -100, -100],
            "loss_mask": [0, 1, 1, 0, 0, 0],
            "weights": [0, 0.5, 0.5, 0, 0, 0],
            "position_ids": [0, 1, 2, 0, 1, 0],
            "token_type_ids": [0, 1, 0, 0, 0, 0],
        }
    ]


def test_a_separator_that_could_shift_or_spoil_a_field_is_refused():
    rows = [{"input_ids": [5], "scores": [0.5]}]
    for separator, words in [(9, "broadcast=True"), ({"input_ids": 9}, "shifted")]:
        with pytest.raises(ElementError, match=f"'scores'.*{words}"):
            packed(rows, 2, separator=separator)
    with pytest.raises(ElementError, match="'scores'"):
        packed([{"text": [5], "scores": [0.5]}], 2, separator=9)
    for options, last in [
        ({"separator": {"input_ids": 9, "scores": 1}}, 1),
        ({"separator": {"input_ids": 9, "scores": None}}, 0),
        ({"separator": 9, "broadcast": True}, 9),
    ]:
        assert packed(rows, 2, **options) == [{"input_ids": [5, 9], "scores": [0.5, last]}]
    refused, settled = (
        Loader(Dataset.from_source(rows).pack(2, separator={"input_ids": 9} | more), 0)
        for more in ({}, {"scores": None})
    )
    settled.load_state_dict(refused.state_dict())


def test_a_mask_goes_with_its_own_tokens_where_two_fields_happen_to_be_equally_long():
    rows = [{"input_ids": [5] * n, "attention_mask": [1] * n, "labels": [6]} for n in (1, 2)]
    assert packed(rows, 4, separator={"labels": 9, "input_ids": None}) == [
        {"input_ids": [5, 5, 5, 0], "attention_mask": [1, 1, 1, 0], "labels": [6, 9, 6, 9]}
    ]


@pytest.mark.parametrize("mode", MODES)
def test_overflow(mode):
    rows = [CHAT, {"input_ids": [7] * 4, "labels": [7] * 4}]
    ids = lambda **options: [row["input_ids"] for row in packed(rows, 4, mode=mode, **options)]
    assert ids(overflow="truncate") == [[1, 2, 3, 4], [7] * 4]
    assert ids(overflow="drop") == [[7] * 4]
    assert [n for row in ids(overflow="split") for n in row if n] == [1, 2, 3, 4, 5, 6, 7, 7, 7, 7]
    for overflow in (None, "error"):
        with pytest.raises(ElementError, match=r"length 6 does not fit a row of 4.*overflow="):
            ids(overflow=overflow)
    text = [{"input_ids": [1] * 6, "labels": [1] * 6, "special_tokens_mask": [0] * 6}]
    assert len(packed(text, 4, mode=mode)) == 2
    with pytest.raises(ElementError, match="length 7 with its separator"):
        packed(text, 6, mode=mode, overflow="error", separator=2)
    with pytest.raises(ValueError, match="overflow must be"):
        ids(overflow="cut")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"inputs": [1], "targets": [2] * 5}, "not equally long"),
        ({"input_ids": [1] * 5, "loss_mask": [0, 1, 1, 1, 1]}, "'loss_mask' masks"),
    ],
)
def test_only_plain_text_is_split_unasked(row, words):
    with pytest.raises(ElementError, match=words):
        packed([row], 4)
    assert len(packed([row], 4, overflow="split")) == 2


@pytest.mark.parametrize("dtypes", [["i8"], ["i8", "i4"]])
def test_end_to_end_no_row_holds_part_of_a_masked_example(dtypes, erratic_sizes):
    rows = [
        {key: np.array(values, dtypes[n % len(dtypes)]) for key, values in CHAT.items()}
        for n in range(5)
    ]
    dataset = Dataset.from_source(rows).pack(9, mode="concatenate")
    with pytest.raises(ElementError, match='mode="best_fit"'):
        list(dataset)
    assert len(packed(rows, 12, mode="concatenate")) == 3
    assert len(packed(rows, 9, mode="concatenate", overflow="split")) == 4
    for refused in (dataset, Dataset.from_source(rows).pack(2)):
        with pytest.raises(ElementError, match="overflow="):
            list(refused.ignore_errors())


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
def test_chunks_and_single_rows_give_the_same(overflow, erratic_sizes):
    rng = np.random.default_rng(0)
    rows = [
        {"input_ids": [3] * n, "labels": rng.choice([-100, 4], n).tolist(), "mask": [1] * n}
        for n in rng.integers(0, 9, 60)
    ]
    mixed = [
        {key: np.array(values, "i4" if n % 2 else "i8") for key, values in row.items()}
        for n, row in enumerate(rows)
    ]
    options = {"separator": {"input_ids": 9}, "overflow": overflow}
    assert packed(rows, 6, **options) == packed(mixed, 6, **options)
    dataset = Dataset.from_source(rows).pack(6, **options)
    assert exact(read(dataset, 1, start_method="fork")) == exact(list(dataset))
