"""A real model's loss on padded and on packed batches is that of its documents, one by one."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from mploader import Dataset, Loader, text

END, PAD = 2, 1


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    # Large weights, so that the loss depends on what each token attends to.
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, initializer_range=0.5, **sizes)
    return LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def documents():
    """Every other one begins with a prompt of two tokens."""
    rng = np.random.default_rng(0)
    texts = [rng.integers(3, 32, length).tolist() for length in (5, 9, 3, 7, 4, 6)]
    return [
        {"input_ids": ids, "labels": [-100, -100, *ids[2:]] if number % 2 else ids}
        for number, ids in enumerate(texts)
    ]


def loss_of(model, batches):
    """The mean over all tokens that are predicted."""
    total = count = 0
    for batch in Loader(batches, 0, output="torch"):
        predicted = int((batch["labels"][:, 1:] != -100).sum())
        with torch.no_grad():
            total += float(model(**batch, use_cache=False).loss) * predicted
        count += predicted
    return total / count


def test_padded_batches(model, documents):
    rows = Dataset.from_source(documents)
    masked = rows.map(lambda row: row | {"attention_mask": [1] * len(row["labels"])})
    padded = masked.padded_batch(4, padding_values=PAD)
    assert loss_of(model, padded) == pytest.approx(loss_of(model, rows.batch(1)), rel=1e-5)


@pytest.mark.parametrize("mode", ["next_fit", "best_fit"])
def test_packed_batches(model, documents, mode):
    rows = Dataset.from_source(documents)
    ended = rows.map(lambda row: {key: [*values, END] for key, values in row.items()})
    packed = rows.pack(17, mode=mode, separator=END, padding_values=PAD).batch(2)
    expected = loss_of(model, ended.batch(1))
    assert loss_of(model, packed.map(text.to_causal_lm)) == pytest.approx(expected, rel=1e-5)
