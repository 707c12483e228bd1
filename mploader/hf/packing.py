"""Whether a causal model of transformers would train on packed rows as it would on their documents."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from transformers.utils.generic import is_flash_attention_requested

from mploader.data.elements.padding_roles import IGNORED

_SEGMENTS = "input_ids_segment_ids"
_UNMARKED = (
    "the rows come from pack and have no position_ids. Write pack(length).batch(size)"
    ".map(mploader.text.to_causal_lm), and pass batched=True"
)
_TRIAL_LENGTH = 8
"""Of each of the two documents that a model is tried on."""


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"the documents of a packed row would attend to one another: {reason}. If they are meant "
        "to, give the Trainer allow_cross_document=True."
    )


def collated(collator: Callable[[Any], Any], is_allowed: bool, rows: list[Any]) -> Any:
    """The Trainer drops the fields that a model does not name, so only here can they still be seen."""
    first = rows[0] if isinstance(rows[0], Mapping) else {}
    if all(
        getattr(first.get(key), "ndim", 0) == 2 for key in ("input_ids", "labels", "position_ids")
    ):
        raise ValueError("the dataset's elements are batches; give the Trainer batched=True")
    batch = collator(rows)
    if _SEGMENTS in first and not is_allowed and isinstance(batch, Mapping):
        is_plain = batch.keys() <= {"input_ids", "labels", "attention_mask"}
        if is_plain and not _has_own_mask(batch):
            raise _refusal(_UNMARKED)
    return batch


def check_marked(batch: Any) -> None:
    """A model takes the fields of `pack` as keywords, and ignores them."""
    is_raw = isinstance(batch, Mapping) and _SEGMENTS in batch and "position_ids" not in batch
    if is_raw and not _has_own_mask(batch):
        raise _refusal(_UNMARKED)


def _has_own_mask(batch: Mapping[str, Any]) -> bool:
    """A model takes a mask of queries by keys as it is, and a dict of those for its kinds of layers."""
    mask = batch.get("attention_mask")
    return isinstance(mask, Mapping) or len(getattr(mask, "shape", ())) > 2


def has_positions(batch: Any) -> bool:
    """Whether it has a position for each token, as the batches of `to_causal_lm` do."""
    if not isinstance(batch, Mapping):
        return False
    ids, positions = batch.get("input_ids"), batch.get("position_ids")
    are_tensors = torch.is_tensor(ids) and torch.is_tensor(positions)
    return bool(are_tensors and batch["input_ids"].ndim == 2 and _same_shape(ids, positions))


def _same_shape(first: Any, second: Any) -> bool:
    return bool(first.shape == getattr(second, "shape", None))


def _is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether a row's positions start again and then go on. Those of padding never do both."""
    steps, mask = batch["position_ids"].diff(), batch.get("attention_mask")
    restarts, goes_on = steps <= 0, steps == 1
    if _same_shape(batch["position_ids"], mask):
        restarts &= batch["attention_mask"][:, :-1] != 0
        goes_on &= batch["attention_mask"][:, 1:] != 0
    return bool((goes_on & (restarts.cumsum(-1) > 0)).any())


def is_shifted(batch: Any) -> bool:
    """Whether its labels stand at the tokens that predict them, and nothing tells the model so."""
    if not has_positions(batch) or "shift_labels" in batch:
        return False
    ids, labels = batch["input_ids"], batch.get("labels")
    if not _same_shape(ids, labels):
        return False
    counts = labels[:, :-1] != IGNORED
    are_next = ((labels[:, :-1] == ids[:, 1:]) | ~counts).all()
    return bool(are_next & ((labels[:, :-1] != ids[:, :-1]) & counts).any())


class PackingGuard:
    """Refuses the packed batches whose documents `model` would not keep apart."""

    def __init__(self, model: Any) -> None:
        self.model = model
        parts = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
        self._configs = [part.config for part in parts]
        causal = (part for part in parts if part.can_generate())
        self._inner = next((part for part in causal if not part.config.is_encoder_decoder), None)
        self._leaks: dict[Any, bool] = {}

    @property
    def is_causal_lm(self) -> bool:
        """Whether the model's loss is that of transformers, and not of a module around it."""
        base = getattr(self.model, "get_base_model", lambda: self.model)()  # Under PEFT.
        return self._inner is not None and base is self._inner

    def check(self, wrapped: Any, batch: Mapping[str, Any], args: Any, splits_rows: bool) -> None:
        """`wrapped` is the model as a step calls it. With `splits_rows`, ranks share each row."""
        if self._inner is None:
            return
        if not args.use_cache:
            # transformers sets this once, and misses inner models and those of `model_init`.
            for config in self._configs:
                if getattr(config, "use_cache", False):
                    config.use_cache = False
        if _has_own_mask(batch):
            return
        config = self._inner.config.get_text_config()
        reason = _wrong_setting(config, batch, args, splits_rows)
        if reason and _is_packed(batch):
            raise _refusal(reason)
        # A sharded model must be called on all ranks at once, so a batch's values decide nothing here.
        kind = config._attn_implementation, frozenset(batch)
        if kind not in self._leaks:
            self._leaks[kind] = _leaks(wrapped, batch, config.vocab_size, args)
        if self._leaks[kind] and _is_packed(batch):
            raise _refusal(
                f"in a trial of {type(self._inner).__name__} with attn_implementation={kind[0]!r}, "
                "the logits of a document changed with the one before it. The model builds its mask "
                "without position_ids, or has recurrent or convolutional layers, or its attention "
                "takes no mask. Use 'sdpa' or 'eager' if it has another; or else use padded_batch in "
                "place of pack"
            )


def _wrong_setting(config: Any, batch: Mapping[str, Any], args: Any, splits_rows: bool) -> str:
    if batch.get("attention_mask") is not None:
        return (
            "beside an attention_mask, transformers does not look for documents in position_ids. "
            "Remove it from the batch. If a collator adds it, batch the dataset and pass batched=True"
        )
    if splits_rows:
        return "context parallelism uses a plain causal mask. Set cp_size=1"
    if is_flash_attention_requested(config):
        if len(batch["input_ids"]) > 1 and "cu_seq_lens_q" not in batch:
            return (
                "flash attention finds documents only in a batch of one row. Use "
                "functools.partial(to_causal_lm, varlen=True)"
            )
    elif args.use_cache or batch.get("use_cache"):
        return (
            "with use_cache=True, transformers does not look for documents in position_ids. Set "
            "use_cache=False in the TrainingArguments, and leave it out of the batch"
        )
    elif not getattr(config, "is_causal", True):
        return "with is_causal=False, the mask ignores position_ids. Set config.is_causal = True"
    return ""


def _leaks(model: Any, like: Mapping[str, Any], vocabulary: int, args: Any) -> bool:
    """Whether a document's logits change with the one before it. No list of models could tell.

    Rounding may change too, as where experts get other numbers of tokens. How much is seen from the
    first document's logits when the second changes, which no causal model lets it see.
    """
    length = _TRIAL_LENGTH
    bounds = torch.tensor([0, length, 2 * length], dtype=torch.int32, device=args.device)
    places = torch.arange(2 * length, device=args.device)[None]
    marks: dict[str, Any] = {"position_ids": places % length, "seq_idx": (places // length).int()}
    marks |= {f"cu_seq_lens_{side}": bounds for side in "qk"}
    marks |= {f"max_length_{side}": length for side in "qk"}
    if not like.keys() <= {"input_ids", "labels", *marks}:  # We cannot make up other inputs.
        return False
    # Special tokens lie at the ends of a vocabulary.
    low, span = vocabulary // 4, max(2, vocabulary // 2)

    def logits(changed: Any) -> Any:
        ids = low + (places + changed) % span
        inputs = {"input_ids": ids, "labels": ids, **marks}
        output = model(**{key: inputs[key] for key in like})
        return output.get("logits") if isinstance(output, Mapping) else None

    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            base, other_first, other_second = map(logits, (0, places < length, places >= length))
    finally:
        for module, is_training in modes:
            module.training = is_training
    if base is None or base.shape[:2] != places.shape:
        return False

    def change(other: Any, part: slice) -> float:
        old, new = base[0, part].float(), other[0, part].float()
        return float((new - old).norm() / (old - old.mean(-1, keepdim=True)).norm())

    is_coarse = (
        args.bf16 or args.fp16 or any(each.element_size() < 4 for each in model.parameters())
    )
    rounding = 4 * change(other_second, slice(length)) + (1e-2 if is_coarse else 1e-5)
    return change(other_first, slice(length, None)) > rounding
