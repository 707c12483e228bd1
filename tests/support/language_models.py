"""Tiny models of transformers, documents for them, and the loss on those with no packing."""

from functools import partial

import numpy as np
import torch
import transformers

import mploader.hf
from mploader import Dataset, text


def _document(rng):
    ids = rng.integers(1, 64, rng.integers(2, 20))
    return {"input_ids": ids, "labels": np.where(np.arange(len(ids)) < len(ids) // 3, -100, ids)}


DOCUMENTS = list(map(_document, np.random.default_rng(0).spawn(17)))
DOCUMENTS.sort(key=lambda each: len(each["input_ids"]))  # So that the first row has several.


def batches(size=2, **options):
    rows = Dataset.from_source(DOCUMENTS).pack(24)
    return rows.batch(size).map(partial(text.to_causal_lm, **options))


def model_of(kind="llama", attention="sdpa", **options):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.2}
    own = {
        "gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        "lfm2": {"layer_types": ["conv", "full_attention"]},
    }
    sizes |= {"bos_token_id": 0, "eos_token_id": 0} | own.get(kind, {}) | options
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def mean_loss(model):
    """Over all labels, with each document in a call of its own."""
    logits = [model(torch.tensor(each["input_ids"])[None]).logits[0, :-1] for each in DOCUMENTS]
    labels = [torch.tensor(each["labels"][1:]) for each in DOCUMENTS]
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels))


def trainer_of(model, dataset, ours=None, **options):
    """It takes one step, which subtracts the gradient."""
    options |= {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}
    options |= {"use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("packed", **options)
    ours = {"batched": True} | (ours or {})
    return mploader.hf.Trainer(model, arguments, train_dataset=dataset, **ours)
