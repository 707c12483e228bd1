"""Tokenises two corpora once, and trains a tiny model on a mixture of them.

    python examples/train_language_model.py --steps 100
    python examples/train_language_model.py --steps 200 --prose 0.8

Kill it at any time and run it again: both the tokenising and the training go on. With another
`--prose`, the weights change from where the checkpoint stands. Needs torch and pyarrow.
"""

import argparse
import sysconfig
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from mploader import Dataset, Loader

LENGTH, BATCH, END = 64, 32, 256


def corpora():
    """The standard library's code, and its comments."""
    lines = Dataset.from_text(f"{sysconfig.get_path('stdlib')}/*.py").map(str.strip).filter(bool)
    return {
        "code": lines.filter(lambda line: not line.startswith("#")),
        "prose": lines.filter(lambda line: line.startswith("#")),
    }


def tokenize(text):
    return np.frombuffer(text.encode(), np.uint8).astype(np.int16)


def stored(lines, path, workers):
    if not (path / "manifest.json").exists():
        print(f"tokenising into {path}", flush=True)
        rows = lines.map(tokenize).pack(LENGTH + 1, mode="concatenate", separator=END)
        full = rows.filter(
            lambda row: row["segment_ids"][-1]
        )  # Padding must not count in the loss.
        full.map(lambda row: row["tokens"]).save(path, workers=workers)
    return Dataset.load(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("language-model"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--prose", type=float, default=0.2, help="its share of the tokens")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    stores = [
        stored(lines, options.folder / name, options.workers) for name, lines in corpora().items()
    ]

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(END + 1, 32), torch.nn.Linear(32, END + 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    path = options.folder / "checkpoint.pt"
    saved = torch.load(path) if path.exists() else {"step": 0, "schedule": {}}

    # The past stays as it was. Each row is one draw, so the new weights start with the next batch.
    schedule = saved["schedule"] | {saved["step"] * BATCH: [1 - options.prose, options.prose]}
    # The rows are equally long, so these are shares of the tokens. Documents would need `size_func`.
    mixture = Dataset.sample_from_datasets([rows.shuffle().repeat() for rows in stores], schedule)
    with Loader(mixture.batch(BATCH), options.workers, output="torch") as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        for name in parts.keys() & saved.keys():
            parts[name].load_state_dict(saved[name])
        for step, rows in enumerate(
            islice(loader, max(0, options.steps - saved["step"])), saved["step"] + 1
        ):
            rows = rows.long()
            loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 50 == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states | {"step": step, "schedule": schedule}, path.with_suffix(".new"))
                path.with_suffix(".new").replace(path)
                share = (rows == ord("#")).any(1).float().mean()
                print(
                    f"step {step}: loss {loss:.3f}, and {share:.0%} of the rows have a #",
                    flush=True,
                )


if __name__ == "__main__":
    main()
