"""transformers' `Trainer`, on mploader's workers."""

import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sized
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import has_length

from mploader import arguments
from mploader.checkpoint.commits import at_commits
from mploader.checkpoint.old.rules import by_rules
from mploader.checkpoint.trainer_states import take_rules
from mploader.data.elements.padding_roles import IGNORED
from mploader.dataset.dataset import ON_CHANGE, Dataset
from mploader.errors import CheckpointError
from mploader.hf import packing
from mploader.hf.prepared import PreparedLoader, is_uneven, read_prepared, rows_in
from mploader.hf.preparing import from_accelerates_own, from_loader
from mploader.loader import Loader
from mploader.plan.record_indexing import known_length
from mploader.runtime.session import Session

STATE_FILE = "mploader_state.json"
_STEPS = "batches an epoch and a step"
_BATCHES_SORTED_TOGETHER = 50

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        "mploader.hf.Trainer needs a newer transformers; run `pip install -U transformers`"
    )


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that loads its data on mploader's workers, and resumes exactly.

    Its `train_dataset` and `eval_dataset` may also be an `mploader.Dataset`, which you shuffle
    yourself. It trains on the packed batches of `text.to_causal_lm` too.

    Args:
        *args: The positional arguments of `transformers.Trainer`.
        batched: Whether the elements of each `mploader.Dataset` are already whole batches, so that
            no collator is called. A pipeline with `lanes` needs this.
        on_change: What to do if an `mploader.Dataset` has changed since the checkpoint: "refuse" or
            "continue", as for a `Loader`.
        allow_cross_document: The Trainer refuses packed rows if the model would let their documents
            attend to one another. True allows that.
        **options: The keyword arguments of `transformers.Trainer`.

    Examples:
        >>> import mploader.hf, transformers
        >>> config = transformers.LlamaConfig(
        ...     vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1
        ... )
        >>> model = transformers.LlamaForCausalLM(config)
        >>> rows = Dataset.from_source([[1, 2, 3], [4, 5]]).repeat().pack(8)
        >>> batches = rows.batch(2).map(mploader.text.to_causal_lm)
        >>> arguments = transformers.TrainingArguments("run", max_steps=2, use_cpu=True)
        >>> trainer = mploader.hf.Trainer(model, arguments, train_dataset=batches, batched=True)
        >>> trainer.train().global_step  # doctest: +ELLIPSIS
        {'train_runtime': ...}
        2
    """

    def __init__(
        self,
        *args: Any,
        batched: bool = False,
        on_change: str = "refuse",
        allow_cross_document: bool = False,
        **options: Any,
    ) -> None:
        self._allows_cross_document = bool(allow_cross_document)
        self._guard: packing.PackingGuard | None = None
        self._loss_and_labels = [0.0, 0.0]
        """Their sums over this rank's packed batches in an evaluation."""
        self._wants_own_mean = False
        self.batched = bool(batched)
        self._on_change = arguments.one_of("on_change", on_change, ON_CHANGE)
        self._eval_dataloaders: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None
        """Our state in the checkpoint that the run resumes from, if it is to be used."""
        self._rows_of_loss: int | None = None
        super().__init__(*args, **options)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> PreparedLoader:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        if isinstance(dataset, Loader):
            raise TypeError(
                "give the Trainer the Dataset itself, with batched=True; it makes the Loader"
            )
        if isinstance(dataset, Dataset):
            prepared = self._from_pipeline(dataset, description, batch_size, is_training, seed)
        else:
            theirs = super()._get_dataloader(
                dataset, description, batch_size, sampler_fn, is_training
            )
            prepared = from_accelerates_own(self.accelerator, theirs, seed)
            if dataloader_key is not None and self.args.dataloader_persistent_workers:
                self._eval_dataloaders[dataloader_key] = prepared
        self.gather_function = self._gather
        return prepared

    def _check_packing(self, model: Any, inputs: Any) -> bool:
        """Returns whether the loss is a causal model's own, on whole rows with positions."""
        if self._guard is None or self._guard.model is not self.model:
            self._guard = packing.PackingGuard(self.model)
        is_stock = type(self).compute_loss is transformers.Trainer.compute_loss
        is_stock = is_stock and self._guard.is_causal_lm
        if is_stock and not self._allows_cross_document:
            packing.check_marked(inputs)
        # Under sequence parallelism, a rank has only a part of each row.
        if not packing.has_positions(inputs) or self.get_sp_size() > 1:
            return False
        splits_rows = self.get_cp_size() > 1
        if not self._allows_cross_document:
            self._guard.check(model, inputs, self.args, splits_rows)
        if not is_stock or self.compute_loss_func is not None or "labels" not in inputs:
            return False
        if packing.is_shifted(inputs):
            raise ValueError(
                "each label is the token after its own, and the model would shift the labels again. "
                "Leave shift=True out of to_causal_lm, or give the Trainer a compute_loss_func that "
                "shifts nothing."
            )
        return not splits_rows and "shift_labels" not in inputs

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        self._check_packing(model, inputs)
        return super().training_step(model, inputs, *args, **options)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if self._wants_own_mean:  # A count for all ranks would include their fillers.
            return None
        # transformers would not count a row's first label, which shifted labels have.
        batches = [
            {**batch, "shift_labels": batch["labels"]} if packing.is_shifted(batch) else batch
            for batch in batch_samples
        ]
        return super()._get_num_items_in_batch(batches, device)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        loader = self.accelerator.gradient_state.active_dataloader
        is_pipeline = isinstance(loader, PreparedLoader) and isinstance(loader.loader, Loader)
        weighs_labels = self._wants_own_mean = self._check_packing(model, inputs) and is_pipeline
        try:
            result = super().prediction_step(model, inputs, *args, **options)
        finally:
            self._wants_own_mean = False
        is_counted = weighs_labels and result[0] is not None and loader.real_rows != 0
        if is_counted and (labels := int((inputs["labels"][..., 1:] != IGNORED).sum())):
            self._loss_and_labels[0] += float(result[0]) * labels
            self._loss_and_labels[1] += labels
        weighs_rows = is_uneven(loader) and result[0] is not None
        self._rows_of_loss = rows_in(inputs) if weighs_rows else None
        return result

    def _gather(self, data: Any) -> Any:
        """A step gathers its loss first, repeated as for a full batch. It must count once a row."""
        rows, self._rows_of_loss = self._rows_of_loss, None
        return self.accelerator.gather_for_metrics(
            data if rows is None else data[:1].repeat(rows),
            use_gather_object=self.args.eval_use_gather_object,
        )

    def _from_pipeline(
        self, dataset: Dataset, description: str, batch_size: int, is_training: bool, seed: int
    ) -> PreparedLoader:
        args, count = self.args, None
        if not self.batched:
            if dataset._node.has_lanes:
                raise ValueError(
                    "batches are made inside lanes: call batch before lanes, and pass batched=True"
                )
            drops = args.dataloader_drop_last
            if is_training and args.train_sampling_strategy == "group_by_length":
                if has_length(dataset):
                    count = partial(_batch_count, dataset, batch_size, drops)
                by_length = partial(_by_length, batch_size, drops, self._length_function())
                groups = dataset.batch(batch_size * _BATCHES_SORTED_TOGETHER, collate=by_length)
                groups = groups.flat_map(iter, name="group_by_length")
            else:
                groups = dataset.batch(batch_size, drops, collate=list)
            collator = self._get_collator_with_removed_columns(self.data_collator, description)
            collator = partial(packing.collated, collator, self._allows_cross_document)
            dataset = groups.map(collator, seed_globals=True, name="data_collator")
        context = args.dataloader_multiprocessing_context
        forks = sys.platform == "linux" and context in (None, "fork")
        method = "fork" if forks else "forkserver"
        loader = Loader(
            dataset,
            args.dataloader_num_workers,
            seed=seed,
            start_method=method,
            name=description,
            on_change=self._on_change,
        )
        remainder = "drop" if args.dataloader_drop_last else "pad"
        prepared = from_loader(self.accelerator, loader, remainder, count)
        if not is_training:
            Session.of(prepared.loader).engine.last_epoch = 0
        return prepared

    def _length_function(self) -> Callable[[Any], int]:
        names = getattr(self.processing_class, "model_input_names", None) or ["input_ids"]
        return partial(_length, self.args.length_column_name, names[0])

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *args, **options)
        dataloader.set_epoch(0)
        dataloader.rows_given, self._loss_and_labels = 0, [0.0, 0.0]
        try:
            # A resume may pass over an evaluation, which therefore must not move the next shuffle.
            with torch.random.fork_rng(devices=[], enabled=self.is_in_train):
                output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            if isinstance(dataloader.loader, Loader):
                dataloader.loader.resize(0)  # The Trainer keeps it, and would keep its workers.
        if isinstance(dataloader.dataset, Sized):
            return output
        sums = torch.tensor([self._loss_and_labels], device=self.args.device)
        loss, labels = self.accelerator.gather(sums).sum(0).tolist()
        # Packed batches differ in their labels, so the mean of their means would not do.
        if labels:
            output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss / labels
        rows = torch.tensor([dataloader.rows_given], device=self.args.device)
        return output._replace(num_samples=int(self.accelerator.gather(rows).sum()))

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if isinstance(loader := self.callback_handler.train_dataloader, PreparedLoader):
            state = loader.state_dict() | {_STEPS: self._steps_in_an_epoch(loader)}
            if self.args.should_save:
                Path(output_dir, STATE_FILE).write_text(json.dumps(state))

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        folder, self._saved = options.get("resume_from_checkpoint"), None
        if folder is not None and not self.args.ignore_data_skip:
            path = Path(folder, STATE_FILE)
            self._saved = json.loads(path.read_text()) if path.exists() else None
        return super()._inner_training_loop(*args, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        if isinstance(dataloader, PreparedLoader) and self._saved is not None:
            take_rules(dataloader.loader, read_prepared(self._saved).ranks[0])
        return super().set_initial_training_values(args, dataloader, *rest)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        if isinstance(train_dataloader, PreparedLoader):
            # Without a length, the Trainer's count of epochs starts from 0 again at a resume.
            train_dataloader.counts_own_epochs = not has_length(train_dataloader)
            if self._saved is not None:
                self._load_position(train_dataloader, self._saved)
            elif (
                resume_from_checkpoint and self.state.global_step and not self.args.ignore_data_skip
            ):
                self._check_can_count(train_dataloader, Path(resume_from_checkpoint, STATE_FILE))
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _check_can_count(self, loader: PreparedLoader, missing: Path) -> None:
        """Raises unless the number of steps alone tells which samples the checkpoint has trained on."""
        if (counts := self._steps_in_an_epoch(loader)) is None:
            reason = "the dataset has no length, so the number of steps does not tell the epoch"
        elif not loader.batches.order_follows_epoch:
            reason = "the order of this dataset or sampler cannot be made again without it"
        else:
            batches, in_a_step = counts
            epochs, steps = divmod(self.state.global_step, max(1, -(-batches // in_a_step)))
            if math.isclose(epochs + steps * in_a_step / max(1, batches), self.state.epoch or 0):
                return
            reason = (
                "the data, the ranks, the batch size or gradient_accumulation_steps have changed"
            )
        raise CheckpointError(
            f"{missing} is missing, and {reason}. The Trainer would repeat or skip data. Resume from "
            "a checkpoint that has that file, or pass ignore_data_skip=True to start an epoch afresh."
        )

    def _steps_in_an_epoch(self, loader: PreparedLoader) -> list[int] | None:
        """The batches of an epoch and of a step, from which the Trainer works out where a resume is."""
        return [len(loader), self.args.gradient_accumulation_steps] if has_length(loader) else None

    def _load_position(self, loader: PreparedLoader, state: dict[str, Any]) -> None:
        loader.load_state_dict(state)
        saved, own = state.get(_STEPS), self._steps_in_an_epoch(loader)
        if saved and own and saved != own:
            raise CheckpointError(
                f"the checkpoint had {saved[0]:,} batches an epoch on each rank and {saved[1]} a step, "
                f"and this run has {own[0]:,} and {own[1]}, so the Trainer would repeat or skip data. "
                "Keep the ranks, the batch size and gradient_accumulation_steps, or pass "
                "ignore_data_skip=True to start an epoch afresh."
            )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        if self._saved is not None:
            return dataloader
        warnings.warn(
            f"the checkpoint has no {STATE_FILE}, so {num_batches:,} batches are read and skipped",
            stacklevel=2,
        )
        return _Skipping(dataloader, num_batches)


class _Skipping:
    def __init__(self, loader: PreparedLoader, count: int) -> None:
        self.set_epoch, self._loader, self._count = loader.set_epoch, loader, count

    def __iter__(self) -> Iterator[Any]:
        return islice(self._loader, self._count, None)


def _batch_count(dataset: Dataset, size: int, drops: bool, rules: int, commits: Any) -> int:
    length = known_length(by_rules(rules, at_commits(dataset._node, dict(commits))))
    return length // size if drops else -(-length // size)


def _length(column: str, main_input: str, element: Any) -> int:
    return int(element[column]) if column in element else len(element[main_input])


def _by_length(
    size: int, drops: bool, length: Callable[[Any], int], elements: list[Any]
) -> list[list[Any]]:
    """The longest come first, as in transformers' own grouping."""
    kept = elements[: len(elements) - len(elements) % size] if drops else elements
    elements = sorted(kept, key=length, reverse=True)
    return [elements[start : start + size] for start in range(0, len(elements), size)]
