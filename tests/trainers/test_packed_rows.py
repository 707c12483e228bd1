"""Hugging Face's Trainer on the batches of `to_causal_lm`, against the same documents one by one."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

import mploader.hf
from mploader import Dataset, text
from support.language_models import DOCUMENTS, batches, mean_loss, model_of, trainer_of


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.mark.parametrize(
    ("kind", "attention", "varlen"),
    [
        ("llama", "sdpa", False),
        ("llama", "eager", True),
        ("gpt2", "sdpa", True),
        ("mixtral", "sdpa", False),
    ],
)
def test_loss_and_gradients_are_those_of_the_documents(kind, attention, varlen):
    model, dataset = model_of(kind, attention), batches(varlen=varlen)
    unpacked, count = copy.deepcopy(model), len(list(dataset))
    loss = mean_loss(unpacked)
    loss.backward()
    trainer = trainer_of(model, dataset, gradient_accumulation_steps=count)
    assert count > 2
    assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    for after, before in zip(model.parameters(), unpacked.parameters()):
        torch.testing.assert_close(after, before - before.grad, atol=1e-5, rtol=0)


def test_predictions_come_with_their_labels():
    dataset = batches(varlen=True)
    output = trainer_of(model_of(), dataset).predict(dataset)
    wanted = np.concatenate([each["labels"][1:] for each in DOCUMENTS])
    assert output.label_ids[output.label_ids != -100].tolist() == wanted[wanted != -100].tolist()
    assert output.predictions.shape[:2] == output.label_ids.shape


def test_a_cache_that_transformers_leaves_on_is_turned_off():
    dataset = batches()
    options = {"gradient_accumulation_steps": len(list(dataset))}
    trainer = trainer_of(None, dataset, {"model_init": lambda: model_of()}, **options)
    assert trainer.train().training_loss == pytest.approx(mean_loss(model_of()).item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_rounding_is_not_taken_for_attention(kind):
    trainer_of(model_of(kind).bfloat16(), batches()).train()


def test_the_trial_leaves_dropout_as_it_was():
    def losses(**ours):
        return trainer_of(model_of(attention_dropout=0.5), batches(), ours).train().training_loss

    assert losses() == losses(allow_cross_document=True)


def with_fields(**fields):
    return batches().map(lambda batch: batch | {k: make(batch) for k, make in fields.items()})


def with_attention(name):
    model = model_of()
    model.config._attn_implementation_internal = name
    return model


def without_a_mask():
    attention = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("maskless", attention)
    return with_attention("maskless")


def rows():
    return Dataset.from_source(DOCUMENTS).pack(24)


ones = lambda batch: np.ones_like(batch["input_ids"])
LEAKS = {
    "Remove it": lambda: (model_of(), with_fields(attention_mask=ones), {}),
    "use_cache=False in": lambda: (model_of(), batches(), {"use_cache": True}),
    "leave it out of the batch": lambda: (model_of(), with_fields(use_cache=lambda _: True), {}),
    "is_causal = True": lambda: (model_of(is_causal=False), batches(), {}),
    "trial of BloomForCausalLM": lambda: (model_of("bloom", "eager"), batches(), {}),
    "trial of Lfm2ForCausalLM": lambda: (model_of("lfm2"), batches(varlen=True), {}),
    "'maskless'": lambda: (without_a_mask(), batches(), {}),
    "no position_ids": lambda: (model_of(), rows().batch(2), {}),
}


@pytest.mark.parametrize("advice", LEAKS)
def test_settings_under_which_documents_attend_to_others_are_refused(advice):
    model, dataset, options = LEAKS[advice]()
    trainer = trainer_of(model, dataset, **options)
    for run in (trainer.train, partial(trainer.evaluate, dataset)):
        with pytest.raises(ValueError, match=f"attend to one another.*{advice}"):
            run()
    allowed = trainer_of(model, dataset, {"allow_cross_document": True}, **options)
    loss = allowed.evaluate(dataset)["eval_loss"]
    assert loss != pytest.approx(mean_loss(model).item(), rel=1e-5)


def test_flash_attention_needs_one_row():
    with pytest.raises(ValueError, match="varlen=True"):
        trainer_of(with_attention("flash_attention_2"), batches()).train()


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_documents_with_positions_are_not_taken_for_packed_ones(side):
    mask = np.array([[1, 1, 1, 0, 0], [1] * 5])[:, :: -1 if side == "left" else 1].copy()
    positions = np.where(mask, mask.cumsum(1) - 1, 1)
    batch = {"input_ids": mask * 7, "labels": np.where(mask, 7, -100), "position_ids": positions}
    dataset = Dataset.from_tensors(batch | {"attention_mask": mask})
    trainer_of(model_of("bloom", "eager"), dataset, use_cache=True).train()


def test_a_mask_of_the_users_own_is_left_to_the_model():
    def blocks(batch):
        documents = (batch["position_ids"] == 0).cumsum(1)
        return np.tril(documents[:, :, None] == documents[:, None])[:, None]

    model, dataset = model_of(), with_fields(attention_mask=blocks)
    loss = trainer_of(model, dataset).evaluate(dataset)["eval_loss"]
    assert loss == pytest.approx(mean_loss(model).item(), rel=1e-5)


def test_shifted_labels_need_a_loss_that_shifts_nothing():
    def unshifting(output, labels, num_items_in_batch):
        logits = output.logits.flatten(0, 1)
        total = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
        return total / num_items_in_batch

    model, dataset = model_of(), batches(shift=True)
    with pytest.raises(ValueError, match="Leave shift=True out"):
        trainer_of(model, dataset).train()
    wanted, options = mean_loss(model).item(), {"gradient_accumulation_steps": len(list(dataset))}
    trainer = trainer_of(model, dataset, {"compute_loss_func": unshifting}, **options)
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-5)


def test_the_trainer_may_batch_packed_rows_itself():
    model, dataset = model_of(), rows().map(text.to_causal_lm)
    trainer = trainer_of(model, dataset, {"batched": False}, per_device_eval_batch_size=3)
    loss = trainer.evaluate(dataset)["eval_loss"]
    assert loss == pytest.approx(mean_loss(model).item(), rel=1e-5)


@pytest.mark.parametrize(("make", "advice"), [(rows, "to_causal_lm"), (batches, "batched=True")])
def test_what_a_collator_would_spoil_is_refused(make, advice):
    with pytest.raises(Exception, match=advice) as caught:
        trainer_of(model_of(), make(), {"batched": False}).train()
    assert isinstance(caught.value, (ValueError, mploader.Error))
