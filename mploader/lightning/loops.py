"""All that we use of Lightning's loops, which are private, so that a new release is checked here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mploader.torch.internals import leaves_of


class FitLoop:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop

    @property
    def train_loaders(self) -> list[Any]:
        combined = self._loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def on_each_train_loader(self, action: Callable[[Any], None]) -> None:
        """Called whenever the job gives a loader, before Lightning asks for its length."""
        self._loop._data_source.dataloader = partial(_requested, self._loop._data_source, action)

    @property
    def holds_a_batch(self) -> bool:
        """Without a length, it takes one batch ahead, to know which is the last."""
        return bool(getattr(self._loop._data_fetcher, "batches", None))

    @property
    def has_had_last_batch(self) -> bool:
        return bool(self._epoch_loop._num_ready_batches_reached())

    @property
    def validation_loaders(self) -> list[Any]:
        combined = self._epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def skips_a_validation(self) -> bool:
        """Whether one is about to run, which a resume from here will pass over."""
        steps, fetcher = self._epoch_loop.batch_progress.total, self._loop._data_fetcher
        if steps.completed == steps.processed or fetcher is None:
            return False
        return bool(self._epoch_loop._should_check_val_fx(fetcher))

    def pass_over_validation_without_draws(self) -> None:
        """To pass over one, it makes the loaders' iterators, also where none was due."""
        loop = self._epoch_loop.val_loop

        def pass_over() -> None:
            del loop.increment_progress_to_evaluation_end
            with torch.random.fork_rng(devices=[]):
                loop.increment_progress_to_evaluation_end()

        loop.increment_progress_to_evaluation_end = pass_over

    @property
    def resumes_inside_an_epoch(self) -> bool:
        return bool(self._loop.restarting)

    @property
    def has_loaded_states(self) -> bool:
        return not self._loop._combined_loader_states_to_load

    @property
    def has_reloaded(self) -> bool:
        """Whether this epoch, which is not the first, has asked for its loaders again."""
        reloads = self._trainer.reload_dataloaders_every_n_epochs
        return bool(
            reloads and self._loop._last_train_dl_reload_epoch == self._trainer.current_epoch > 0
        )

    @property
    def will_start_fetching(self) -> bool:
        """At an epoch's start. After a resume, it goes on with the iterators that it has."""
        is_resuming = getattr(self._loop, "is_resuming", False)  # Older ones never get to resume.
        return not (is_resuming or self._epoch_loop.restarting)

    def keep_the_rhythm_of_reloads(self) -> None:
        """It counts the epochs between reloads from a resume, and an unbroken run from epoch 0."""
        if every := self._trainer.reload_dataloaders_every_n_epochs:
            self._loop._last_train_dl_reload_epoch -= self._loop._last_train_dl_reload_epoch % every

    def reload_if_due(self) -> None:
        self._loop.setup_data()

    def start_fetching_again(self) -> None:
        iter(self._loop._data_fetcher)

    def fetch_nothing(self) -> None:
        """For the rest of this epoch."""
        self._loop._data_fetcher.done, self._loop._data_fetcher.batches = True, []

    def forget_last_epoch(self) -> None:
        """In some resumes it moves on to the next epoch, and still counts the last one's batches."""
        batches = self._epoch_loop.batch_progress
        batches.total.completed = batches.total.processed
        batches.reset_on_run()
        if self._epoch_loop.restarted_on_train_batch_end:
            self._epoch_loop.reset_restart_stage()
            self._epoch_loop.scheduler_progress.reset_on_run()
            self._epoch_loop.automatic_optimization.optim_progress.reset_on_run()
            self._epoch_loop.val_loop.batch_progress.total.reset()


def _requested(source: Any, action: Callable[[Any], None]) -> Any:
    given = type(source).dataloader(source)
    for loader in leaves_of(getattr(given, "flattened", given)):
        action(loader)
    return given


def loader_states_in(checkpoint: dict[str, Any]) -> list[Any]:
    """Lightning's own list, with rank 0's state for each loader that has one."""
    states: list[Any] = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
    return states
