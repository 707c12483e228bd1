"""Trains a click model from partitioned Parquet, with no Python object made for any row.

    python examples/train_recommender.py [--folder clicks] [--workers N]

If the folder is not there, it is filled with made-up clicks first. Needs torch and pyarrow.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from mploader import Dataset, Loader

ITEMS, DAYS, ROWS = 200, 8, 20_000


def write_clicks(folder):
    """People click on an item if their history is mostly of its half of the catalogue."""
    rng = np.random.default_rng(0)
    for day in range(DAYS):
        taste, lengths = rng.integers(0, 2, ROWS), rng.integers(0, 9, ROWS)
        history = np.repeat(taste, lengths) + 2 * rng.integers(0, ITEMS // 2, lengths.sum())
        item = rng.integers(0, ITEMS, ROWS)
        table = {
            "day": np.full(ROWS, day),
            "item": item,
            "history": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), history),
            "age": pa.array(rng.uniform(18, 80, ROWS), pa.float32(), mask=rng.random(ROWS) < 0.1),
            "agent": rng.choice(["phone", "desktop", "bot"], ROWS),
            "click": rng.random(ROWS) < np.where(item % 2 == taste, 0.9, 0.1),
        }
        pq.write_to_dataset(pa.table(table), folder, ["day"], row_group_size=5000)


def is_human(rows):
    return rows["agent"] != "bot"


def features(rows):
    age, click = (rows["age"] - 50) / 20, rows["click"].astype(np.float32)
    return {"item": rows["item"], "history": rows["history"], "age": age, "click": click}


def batches(rows):
    return rows.filter(is_human, batched=True).map(features, batched=True).ragged_batch(1024)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.item = torch.nn.Embedding(ITEMS, 8)
        self.history = torch.nn.EmbeddingBag(ITEMS, 8, include_last_offset=True)
        self.age = torch.nn.Linear(1, 1)

    def forward(self, batch):
        match = (self.item(batch["item"]) * self.history(*batch["history"])).sum(1)
        return match + self.age(batch["age"][:, None])[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("clicks"))
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    if not options.folder.exists():
        write_clicks(options.folder)
    train, test = (
        Dataset.from_parquet(
            options.folder, filters=[("day", test, DAYS - 1)], fill_nulls={"age": 50}
        )
        for test in ("<", "=")
    )
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with Loader(batches(train.shuffle_blocks()), options.workers, output="torch") as loader:
        for _ in range(3):
            for batch in loader:
                optimizer.zero_grad()
                torch.nn.functional.binary_cross_entropy_with_logits(
                    model(batch), batch["click"]
                ).backward()
                optimizer.step()
    with Loader(batches(test), options.workers, output="torch") as loader, torch.no_grad():
        hits = torch.cat([(model(batch) > 0) == batch["click"] for batch in loader])
    print(f"accuracy on the last day: {hits.float().mean():.3f}")


if __name__ == "__main__":
    main()
