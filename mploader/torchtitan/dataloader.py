"""torchtitan's loader interface, over a `Loader`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader

from mploader.dataset.dataset import Dataset
from mploader.loader import Loader
from mploader.text import to_causal_lm


class DataLoader(BaseDataLoader):  # type: ignore[misc]
    """A data loader for torchtitan that resumes on any number of data-parallel ranks.

    Put a `DataLoader.Config` where your recipe has a `GrainDataLoader.Config`. torchtitan's trainer
    then builds this loader, reads its microbatches, and saves its state with the model.

    Args:
        config: The `DataLoader.Config`.
        dp_world_size: The number of data-parallel ranks.
        dp_rank: This process's rank among them.
        tokenizer: The job's tokenizer, which is passed to the config's `dataset`.
        max_context_length: The most tokens in a row.
        num_tokens_per_microbatch: The number of tokens in a microbatch, with its padding.
        **unused: Any other arguments that torchtitan passes. They are ignored.

    Examples:
        >>> from mploader.torchtitan import DataLoader
        >>> def rows(tokenizer, length):
        ...     return Dataset.from_source([[5, 6, 7], [8, 9]]).pack(length)
        >>> loader = DataLoader(
        ...     DataLoader.Config(dataset=rows, workers=0),
        ...     dp_world_size=1,
        ...     dp_rank=0,
        ...     tokenizer=None,
        ...     max_context_length=6,
        ...     num_tokens_per_microbatch=6,
        ... )
        >>> next(loader).labels.tolist()
        [6, 7, -100, 9, -100, -100]
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        """The loader's settings. It also has torchtitan's `max_num_documents` and `num_mtp_layers`.

        Args:
            dataset: A function that takes torchtitan's tokenizer and a length, and returns a
                `Dataset` that ends with `pack(length)`. If `max_num_documents` is set, the function
                also gets the keyword `max_segments`, to pass on to `pack`.
            lanes: The `count` for `Dataset.lanes`. With None, there are no lanes, so every rank
                tokenises and packs all of the data.
            allow_uneven: As in `Dataset.lanes`.
            repeat: Whether a dataset that ends starts again. torchtitan's validator sets this field
                itself.
            seed: The seed of the `Loader`.
            workers: The number of workers of the `Loader`.
            loader_options: Other arguments of the `Loader`, such as `on_change` or `cache_dir`.

        Examples:
            >>> from mploader import text
            >>> from mploader.torchtitan import DataLoader
            >>> def rows(tokenizer, length, max_segments=None):
            ...     documents = Dataset.from_jsonl("web/*.jsonl.zst").shuffle_blocks().repeat()
            ...     tokens = documents.map(text.Tokenize(tokenizer))
            ...     return tokens.pack(length, max_segments=max_segments)
            >>> config = DataLoader.Config(dataset=rows, lanes=256)
        """

        dataset: Callable[..., Dataset]
        lanes: int | None = None
        allow_uneven: bool = False
        repeat: bool = True
        seed: int = 0
        workers: int | str | None = None
        loader_options: dict[str, Any] = field(default_factory=dict)

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        if dp_world_size > 1 and not config.repeat:
            raise ValueError(
                "with repeat=False, ranks may run out at different steps and leave the others "
                "waiting; pass repeat=True, and set the number of steps"
            )
        self.max_num_documents = config.max_num_documents
        self._context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,  # Grain's, which no collator reads.
            max_num_documents=config.max_num_documents,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=self._context)
        self.loader = Loader(
            _microbatches(config, self._context),
            config.workers,
            seed=config.seed,
            rank=dp_rank,
            world_size=dp_world_size,
            **config.loader_options,
        )
        """The `Loader` that makes the microbatches, for its `stats`, `skip` and `trace`."""
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        """Goes on where the last iterator stopped, as torchtitan's own loader does."""
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = iter(self.loader)
        batch = next(self._batches)
        _check_fits(batch, self._context)
        ids, labels, positions = (batch[key][0] for key in ("input_ids", "labels", "position_ids"))
        # torchtitan's collator pads, pins and counts, so that all three are as its models expect.
        return self._collate([TextSequence(input_ids=ids, labels=labels, positions=positions)])

    def state_dict(self) -> dict[str, Any]:
        """That of the `Loader`, whose keys `torch.distributed.checkpoint` can share out anew."""
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """An empty state changes nothing, as in torchtitan's own loader."""
        if state_dict:
            self.loader.load_state_dict(state_dict)
            self._batches = None

    def close(self) -> None:
        """Ends the workers."""
        self.loader.close()


def _shape(context: Any) -> tuple[int, int]:
    """The fewest equal rows that fill a microbatch and fit the context, and their length."""
    count = -(-context.num_tokens_per_microbatch // context.max_context_length)
    return count, context.num_tokens_per_microbatch // count


def _microbatches(config: DataLoader.Config, context: Any) -> Dataset:
    (count, length), limit = _shape(context), {}
    if (most := context.max_num_documents) is not None:
        if most < count:
            raise ValueError(
                f"a microbatch has {count} rows of {length:,} tokens, so max_num_documents must be "
                f"at least {count}, not {most}"
            )
        limit["max_segments"] = most // count
    rows = config.dataset(context.tokenizer, length, **limit)
    if not isinstance(rows, Dataset):
        raise TypeError(f"dataset must return an mploader.Dataset, not {type(rows).__name__}")
    if rows._node.has_lanes:
        raise ValueError(
            "microbatches are made inside lanes: leave lanes() out of the dataset, and pass the "
            "count as DataLoader.Config(lanes=...)"
        )
    if not rows._node.never_ends:
        rows = rows.repeat() if config.repeat else rows
    elif not config.repeat:
        raise ValueError(
            "repeat=False asks for one pass, as a validator with steps=-1 does, but the dataset "
            "never ends; leave repeat() out of it"
        )
    flatten = partial(to_causal_lm, shift=True, varlen=True)
    batches = rows.batch(count).map(flatten, name="to_causal_lm")
    if config.lanes is None:
        return batches
    return batches.lanes(config.lanes, allow_uneven=config.allow_uneven)


def _check_fits(batch: dict[str, Any], context: Any) -> None:
    """torchtitan finds out only on the device, if at all, where an assertion does not say why."""
    count, length = _shape(context)
    if (
        batch["max_length_q"] > context.max_context_length
        or batch["input_ids"].size > count * length
    ):
        raise ValueError(
            f"the dataset's rows hold more than {length:,} tokens; end it with pack(length), for "
            "the length that it is given, and with no batch"
        )
    documents, most = len(batch["cu_seq_lens_q"]) - 1, context.max_num_documents
    if most is not None and documents > most:
        raise ValueError(
            f"a microbatch has {documents:,} documents, and max_num_documents is {most:,}; give pack "
            "the max_segments that the dataset's function is given"
        )
