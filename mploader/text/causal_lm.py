"""Turning packed rows into the arguments of a causal language model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mploader.data.columns.types import Array
from mploader.data.elements.padding_roles import IGNORED, Role, role_of
from mploader.errors import ChoiceNeeded

_LAYOUTS = (("input_ids", "input_ids_"), ("tokens", "tokens_"), ("tokens", ""))
"""The field of tokens, and what `pack` puts before the names of its positions and segment ids."""
_LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask")


def to_causal_lm(
    batch: Mapping[str, Any], *, shift: bool = False, varlen: bool = False
) -> dict[str, Any]:
    """Turns a batch of packed rows into the arguments of a causal language model. Use it in `map`.

    The result is a dict of `input_ids`, `labels` and `position_ids`, in int64. Positions start at 0
    in each document, which is how a model tells the documents apart.

    The labels are the batch's own `labels` if it has them, and otherwise its tokens. A label is
    -100, which means no loss, in the padding, at the first token of each document, and wherever a
    `loss_mask`, `completion_mask` or `assistant_masks` is 0.

    Args:
        batch: A batch from `pack(...).batch(...)`, over dicts with `input_ids` or over plain
            sequences of tokens. A single packed row works too.
        shift: Whether to move each label back to the token that predicts it, for a loop that
            compares logits and labels as they are. Leave it False for the models of transformers,
            which shift the labels themselves.
        varlen: Whether to join the batch into one row without padding, for flash attention. It adds
            `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`, as transformers'
            `DataCollatorWithFlattening` does.

    Examples:
        >>> from mploader.text import to_causal_lm
        >>> (batch,) = Dataset.from_source([[5, 6, 7], [8, 9]]).pack(6).batch(1)
        >>> to_causal_lm(batch)["labels"].tolist()
        [[-100, 6, 7, -100, 9, -100]]
        >>> to_causal_lm(batch, shift=True)["labels"].tolist()
        [[6, 7, -100, 9, -100, -100]]
        >>> to_causal_lm(batch, varlen=True)["cu_seq_lens_q"].tolist()
        [0, 3, 5]
    """
    name, prefix = _layout_of(batch)
    ids = np.array(batch[name], np.int64)
    positions = np.array(batch[f"{prefix}positions"], np.int64)
    segments = np.asarray(batch[f"{prefix}segment_ids"])
    labels = _labels(batch, ids, segments)
    # That is each document's first token, which follows another document, and all padding.
    np.putmask(labels, positions == 0, IGNORED)
    if shift:
        labels = np.roll(labels, -1, axis=-1)  # A row's first label, which comes round, is ignored.
    result: dict[str, Any] = {"input_ids": ids, "labels": labels, "position_ids": positions}
    if not varlen:
        return result
    is_token = segments != 0
    result = {key: values[is_token][None] for key, values in result.items()}
    bounds = np.flatnonzero(np.append(result["position_ids"], 0) == 0)
    longest = int(np.diff(bounds).max(initial=0))
    result |= {f"cu_seq_lens_{side}": bounds.astype(np.int32) for side in "qk"}
    return result | {f"max_length_{side}": longest for side in "qk"}


def _layout_of(batch: Any) -> tuple[str, str]:
    keys = list(batch) if isinstance(batch, Mapping) else []
    for name, prefix in _LAYOUTS:
        if name in keys and f"{prefix}positions" in keys and f"{prefix}segment_ids" in keys:
            return name, prefix
    got = f"the fields {keys}" if keys else f"a {type(batch).__name__}"
    raise ChoiceNeeded(
        "to_causal_lm needs `input_ids` or `tokens` with the positions and segment ids that pack "
        f"gives them, but got {got}. Use it as in pack(length).batch(size).map(to_causal_lm)"
    )


def _labels(batch: Mapping[str, Any], ids: Array, segments: Array) -> Array:
    """Any other field is left out, so none may be one that says where to take a loss."""
    labels = np.array(_aligned(batch, "labels", segments) if "labels" in batch else ids, np.int64)
    for key in batch:
        if key in _LOSS_MASKS:
            labels[_aligned(batch, key, segments) == 0] = IGNORED
        elif key == "attention_mask":
            if not _aligned(batch, key, segments)[segments != 0].all():
                raise ChoiceNeeded(
                    "the attention_mask of these sequences shows that they were padded before pack, "
                    "so the model would train on padding. Tokenise them without padding"
                )
        elif role_of(key) in (Role.LABELS, Role.MASK, Role.WEIGHTS) and key not in (
            "labels",
            "special_tokens_mask",
        ):
            raise ChoiceNeeded(
                f"to_causal_lm would leave out the field {key!r}, which may say where to take a "
                "loss. Before pack, rename it to `labels` or `loss_mask` if it is one of those, or "
                "else remove it"
            )
    return labels


def _aligned(batch: Mapping[str, Any], key: str, segments: Array) -> Array:
    if not np.array_equal(batch.get(f"{key}_segment_ids", segments), segments):
        raise ChoiceNeeded(
            f"to_causal_lm needs a value of {key!r} for each token, but some sequence has more or "
            "fewer. Make them equally long and do not shift them; mask a prompt's labels with -100"
        )
    return np.asarray(batch[key])
