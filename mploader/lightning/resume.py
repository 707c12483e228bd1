"""What Lightning's own saving of loader states gets wrong, put right.

It saves rank 0's state alone, ignores the batch that it has taken ahead, does not load a state from
an epoch's end, and loads one from an epoch's last step as if it were for the next epoch.
"""

import sys
from functools import partial
from typing import Any, NamedTuple

import torch

from mploader import versions
from mploader.errors import CheckpointError
from mploader.lightning.loops import FitLoop, loader_states_in
from mploader.torch.internals import leaves_of
from mploader_lightning import STATE_KEY


class _Saved(NamedTuple):
    """For one loader. Which state a resume needs depends on the arguments of that run's Trainer."""

    inside: Any
    """None once the epoch has had its last batch."""
    next_epoch: Any


def _is_ours(loader: Any) -> bool:
    """Without importing either kind."""
    homes = [("mploader.loader", "Loader"), ("mploader.torch", "DataLoader")]
    return any(isinstance(loader, getattr(sys.modules.get(home), name, ())) for home, name in homes)


def _draws_a_seed(loader: Any) -> bool:
    """From the global generator, when an iterator is made."""
    return isinstance(loader, torch.utils.data.DataLoader) and loader.generator is None


def _keeps_its_iterator(loader: Any) -> bool:
    return _draws_a_seed(loader) and loader.persistent_workers and not _is_ours(loader)


def _stateful(trainer: Any) -> list[Any]:
    loaders = FitLoop(trainer).train_loaders
    return [
        each for each in loaders if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
    ]


def _number_reloaded(trainer: Any) -> bool:
    """A `Loader` that is made anew for each epoch would give the same order in all of them.

    Returns whether there was one.
    """
    loop, kind = FitLoop(trainer), getattr(sys.modules.get("mploader.loader"), "Loader", ())
    loaders = [each for each in loop.train_loaders if isinstance(each, kind) and loop.has_reloaded]
    for loader in loaders:
        # As without reloads, where Lightning's check that it is iterable uses up epoch 0.
        loader.set_epoch(trainer.current_epoch + 1)
    return bool(loaders)


def _keep_rules(trainer: Any, state: dict[str, Any]) -> None:
    """The run goes on by the rules of a `Loader`'s state, also in those that later reloads make."""
    from mploader.checkpoint.trainer_states import take_rules

    if "fingerprint" in state:
        FitLoop(trainer).on_each_train_loader(partial(take_rules, state=state))


def _restore_generators(loader: Any, state: dict[str, Any]) -> None:
    """Those that the drop-in's sampler shuffles by, which must reach the loader that replaces it."""
    if isinstance(loader, torch.utils.data.DataLoader):
        from mploader.torch.generators import Generators

        Generators(loader).write(state.get("generators", {}))


def _spend_an_iterator(loader: Any) -> None:
    """After a reload, an unbroken run makes one that it never reads, and the drop-in draws for it."""
    if isinstance(loader, torch.utils.data.DataLoader):
        from mploader.checkpoint.trainer_states import state_at
        from mploader.runtime.delivery.epochs import Moment

        iter(loader)
        loader.load_state_dict(state_at(loader, Moment.NEXT_EPOCH))


def hooks_for(package: str) -> Any:
    """The hooks of the callback in `mploader_lightning.py`.

    A release that is too old to resume may still save, so that an upgrade can go on from there.
    """
    return _Refusing(package) if versions.is_older(package, "2.2") else _Resuming(package)


class _Refusing(NamedTuple):
    """For a Lightning that saves no loader's state. It leaves jobs without our loaders alone."""

    package: str

    def on_train_start(self, trainer: Any, module: Any) -> None:
        given = trainer.train_dataloader
        if any(map(_is_ours, leaves_of(getattr(given, "loaders", given)))):
            versions.require(self.package, "saving the position of mploader's loaders")


class _Resuming:
    def __init__(self, package: str) -> None:
        self._package = package
        self._epoch: int | None = None
        """That of the latest batch."""
        self._holds_a_batch = self._is_failing = False
        self._loaded: dict[str, Any] | None = None
        """What a checkpoint had, until the first batch after it."""

    def on_train_batch_start(self, trainer: Any) -> None:
        self._epoch, self._loaded = trainer.current_epoch, None
        self._holds_a_batch = FitLoop(trainer).holds_a_batch

    def on_exception(self) -> None:
        self._is_failing = True  # The other ranks may never come to save.

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._loaded is not None:
            checkpoint[STATE_KEY] = self._loaded
            return
        loaders = _stateful(trainer) if self._epoch is not None and "loops" in checkpoint else []
        if any(map(_is_ours, loaders)):
            from mploader.checkpoint.trainer_states import from_all_ranks

            own = [self._states(trainer, each) if _is_ours(each) else None for each in loaders]
            ranks = [own] if self._is_failing else from_all_ranks(own)
            checkpoint[STATE_KEY] = {"epoch": self._epoch, "ranks": ranks}

    def _states(self, trainer: Any, loader: Any) -> list[Any]:
        from mploader.checkpoint.trainer_states import state_at
        from mploader.runtime.delivery.epochs import Moment

        loop, moment = FitLoop(trainer), Moment.BEFORE_LATEST if self._holds_a_batch else Moment.NOW
        with torch.random.fork_rng(devices=[]):
            for each in loop.validation_loaders if loop.skips_a_validation else ():
                # Each draws a seed, which moves the generator that the next epoch is shuffled by.
                if _draws_a_seed(each) and not _keeps_its_iterator(each):
                    torch.empty((), dtype=torch.int64).random_()
            inside = None if loop.has_had_last_batch else state_at(loader, moment)
            return list(_Saved(inside, state_at(loader, Moment.NEXT_EPOCH)))

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or (loaded := checkpoint.get(STATE_KEY)) is None:
            return
        versions.require(self._package, "resuming mploader's loaders")
        self._loaded, states = loaded, loader_states_in(checkpoint)
        for index, saved in enumerate(self._own()):
            if saved is not None:
                states[index] = saved.inside or saved.next_epoch
                _keep_rules(trainer, states[index])

    def _own(self) -> list[_Saved | None]:
        from mploader.checkpoint.trainer_states import own_state

        assert self._loaded is not None
        return [
            ranks[0] and _Saved(*(each[0] and own_state(each) for each in zip(*ranks, strict=True)))
            for ranks in zip(*self._loaded["ranks"], strict=True)
        ]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._is_failing = False
        if self._loaded is None or not (pairs := self._pairs(trainer)):
            return
        loop = FitLoop(trainer)
        loop.pass_over_validation_without_draws()
        loop.keep_the_rhythm_of_reloads()
        with torch.random.fork_rng(devices=[]):
            for each in filter(_keeps_its_iterator, loop.validation_loaders):
                iter(each)  # As the sanity check did in the first run.
        if loop.resumes_inside_an_epoch and all(saved.inside for _, saved in pairs):
            if not loop.has_loaded_states:
                # It had set its loaders up before it read the checkpoint.
                for loader, saved in pairs:
                    loader.load_state_dict(saved.inside)
                loop.start_fetching_again()
        elif trainer.current_epoch > self._loaded["epoch"]:
            loop.forget_last_epoch()
            loop.reload_if_due()  # It would do so next, and may then call no hook.
            self._load_next_epoch(trainer)
            _number_reloaded(trainer)
            for loader, _ in self._pairs(trainer) if loop.has_reloaded else ():
                _spend_an_iterator(loader)
            loop.start_fetching_again()
        else:
            loop.fetch_nothing()

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if _number_reloaded(trainer) and not FitLoop(trainer).will_start_fetching:
            FitLoop(trainer).start_fetching_again()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._loaded is not None:
            # The resume has only finished off the epoch of the checkpoint.
            self._load_next_epoch(trainer)

    def _pairs(self, trainer: Any) -> list[tuple[Any, _Saved]]:
        pairs = zip(_stateful(trainer), self._own(), strict=False)
        return [
            (loader, saved) for loader, saved in pairs if saved is not None and _is_ours(loader)
        ]

    def _load_next_epoch(self, trainer: Any) -> None:
        assert self._loaded is not None
        epoch = self._loaded["epoch"] + 1
        for loader, saved in self._pairs(trainer):
            holders = loader, getattr(loader, "batch_sampler", None)
            samplers = [getattr(each, "sampler", None) for each in holders]
            try:
                loader.load_state_dict(saved.next_epoch)
            except CheckpointError as error:
                # A job that asks for its loaders again may give each epoch data of its own.
                if not trainer.reload_dataloaders_every_n_epochs:
                    raise CheckpointError(
                        f"{error}. If epoch {epoch} is to start on other data, pass "
                        "reload_dataloaders_every_n_epochs=1 to the Trainer."
                    ) from None
                samplers.append(loader)
            if trainer.reload_dataloaders_every_n_epochs:
                _restore_generators(loader, saved.next_epoch)
            for each in samplers:  # Lightning does so only after it has begun to fetch.
                if hasattr(each, "set_epoch"):
                    each.set_epoch(epoch)  # type: ignore[union-attr]
