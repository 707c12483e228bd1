"""`to_causal_lm`, against labels worked out by hand."""

import numpy as np
import pytest

from mploader import Dataset, ElementError, text
from support import plain

NO = -100


def batch_of(rows, length=4, **options):
    return next(iter(Dataset.from_source(rows).pack(length, **options).batch(2)))


@pytest.mark.parametrize("name", [None, "tokens", "input_ids"])
def test_documents_that_are_cut_across_rows_and_padded(name):
    rows = [{name: ids} if name else ids for ids in ([1, 2], [3, 4, 5, 6], [7])]
    batch = batch_of(rows, mode="concatenate", padding_values=9)
    before = plain(batch)
    assert plain(text.to_causal_lm(batch)) == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 7, 9]],
        "labels": [[NO, 2, NO, 4], [NO, 6, NO, NO]],
        "position_ids": [[0, 1, 0, 1], [0, 1, 0, 0]],
    }
    shifted = text.to_causal_lm(batch, shift=True)
    assert shifted["labels"].tolist() == [[2, NO, 4, NO], [6, NO, NO, NO]]
    assert {each.dtype for each in shifted.values()} == {np.dtype(np.int64)}
    flat = plain(text.to_causal_lm(batch, shift=True, varlen=True))
    assert flat["labels"] == [[2, NO, 4, NO, 6, NO, NO]]
    assert (flat["cu_seq_lens_k"], flat["max_length_k"]) == ([0, 2, 4, 6, 7], 2)
    row = {key: values[1] for key, values in batch.items()}
    assert text.to_causal_lm(row, shift=True)["labels"].tolist() == [6, NO, NO, NO]
    assert plain(batch) == before


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [NO, NO, 3]},
        {"loss_mask": [0, 0, 1], "attention_mask": [1, 1, 1], "token_type_ids": [0, 0, 0]},
        {"labels": [NO, 2, 3], "completion_mask": [1, 0, 1]},
    ],
)
def test_a_masked_prompt_stays_masked(fields):
    result = text.to_causal_lm(batch_of([{"input_ids": np.uint16([1, 2, 3])} | fields]))
    assert list(result) == ["input_ids", "labels", "position_ids"]
    assert result["labels"].tolist() == [[NO, NO, 3, NO]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [2, 3]}, "'labels' for each token"),
        ({"attention_mask": [1, 1, 0]}, "padded before pack"),
        ({"loss_weights": [0, 1, 2]}, "leave out the field 'loss_weights'"),
        ({"answer_mask": [0, 1, 1]}, "leave out the field 'answer_mask'"),
    ],
)
def test_what_would_give_a_wrong_loss_is_refused(fields, message):
    with pytest.raises(ElementError, match=message):
        text.to_causal_lm(batch_of([{"input_ids": [1, 2, 3]} | fields]))


@pytest.mark.parametrize("batch", [np.ones((2, 3), int), {"input_ids": np.ones((2, 3), int)}])
def test_a_batch_that_was_not_packed_is_refused(batch):
    with pytest.raises(ElementError, match=r"pack\(length\)"):
        text.to_causal_lm(batch)
