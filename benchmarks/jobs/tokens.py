"""llm and llm8: JSONL documents filtered, tokenised with GPT-2's tokenizer and packed."""

import functools
import json
from functools import partial
from itertools import chain, cycle

import msgspec
import numpy as np

from benchmarks import rivals, workloads
from benchmarks.jobs.job import WORKERS, Job, epochs_of, folder_of
from benchmarks.loaders import plain

FILES, LENGTH, BATCH, LANES = 16, 1024, 8, 16
FILE_BYTES = 6 << 20
"""For each rank."""


def documents():
    """The standard library's source files, in runs of 2 to 120 lines."""
    rng = np.random.default_rng(0)
    for path in cycle(workloads.source_files(workloads.WORKLOADS["text"])):
        lines = workloads.lines(path)
        while lines:
            count = rng.integers(2, 120)
            yield "\n".join(lines[:count])
            del lines[:count]


def corpus(ranks, files=FILES):
    def write(folder):
        texts = documents()
        for number in range(files):
            with open(folder / f"{number:04}.jsonl", "w") as file:
                while file.tell() < FILE_BYTES * ranks:
                    print(json.dumps({"text": next(texts)}), file=file)

    tokenizer_file()
    return sorted(folder_of(f"corpus-{files}x{ranks}", write).iterdir())


def tokenizer_file():
    def write(folder):
        from tokenizers import Tokenizer

        Tokenizer.from_pretrained("openai-community/gpt2").save(str(folder / "tokenizer.json"))

    return folder_of("gpt2", write) / "tokenizer.json"


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(tokenizer_file())).compile()


def is_clean(row):
    return len(row["text"]) >= 200


def tokenize(row):
    return np.from_dlpack(tokenizer().encode(row["text"]).ids_dlpack).astype(np.int32)


def batches(source, length=LENGTH):
    return source.filter(is_clean).map(tokenize).pack(length).batch(BATCH)


def ours(ranks):
    from mploader import Dataset

    dataset = batches(Dataset.from_jsonl(corpus(ranks))).lanes(LANES)
    return epochs_of(dataset, output="torch", world_size=ranks, remainder="keep")


def rows_of(paths):
    decode = msgspec.json.Decoder().decode_lines
    for path in paths:
        with open(path, "rb") as file:
            while piece := file.read(1 << 20):
                yield from decode(piece + file.readline())


def by_hand(paths):
    """Joins documents and cuts rows, which is less work than `pack` with its segments."""
    held, count, size = [], 0, LENGTH * BATCH
    for row in rows_of(paths):
        if is_clean(row):
            held.append(tokenize(row))
            if (count := count + len(held[-1])) >= size:
                tokens, count = np.concatenate(held), count % size
                yield from tokens[: len(tokens) - count].reshape(-1, BATCH, LENGTH)
                held = [tokens[len(tokens) - count :]]
    yield np.concatenate(held)[None]


def with_torch(ranks, as_arrays, at_once=1):
    import torch
    from torch.utils import data

    class Own(data.IterableDataset):
        def __iter__(self):
            own = by_hand(corpus(ranks)[::ranks][data.get_worker_info().id :: WORKERS])
            return own if at_once == 1 else plain.batches(own, at_once)

    # A small array goes through a pipe in less time than a tensor takes through shared memory.
    options = {"collate_fn": np.asarray if at_once == 1 else list} if as_arrays else {}
    loader = data.DataLoader(Own(), None, num_workers=WORKERS, persistent_workers=True, **options)
    return lambda: map(torch.as_tensor, loader if at_once == 1 else chain.from_iterable(loader))


def with_rival(form):
    return form.build(corpus(1), tokenize, shuffled=False).start_epoch


def files_for_rivals():
    for module in rivals.PREPARATIONS:
        rivals.prepare(module, corpus(1))


def unpadded(batch):
    if not isinstance(batch, dict):
        return batch
    if "segment_ids" in batch:
        return batch["tokens"][batch["segment_ids"] > 0]
    return batch["input_ids"][batch["input_ids"] != rivals.PAD]


def tally(batch):
    tokens = unpadded(batch)
    return tokens.numel(), int(tokens.sum())


def job(name, ranks, make_files, loaders):
    loops = {
        "torch": partial(with_torch, ranks, False),
        "torch, sending arrays": partial(with_torch, ranks, True),
        "torch, sending 16 arrays at once": partial(with_torch, ranks, True, 16),
    }
    everyone = {"mploader": partial(ours, ranks)} | loaders | loops
    return Job(name, make_files, everyone, tally, same_data=ranks == 1, loops=tuple(loops))


RIVALS = {name: partial(with_rival, form) for name, form in rivals.RIVALS.items()}
JOBS = [job("llm", 1, files_for_rivals, RIVALS), job("llm8", 8, partial(corpus, 8), {})]
