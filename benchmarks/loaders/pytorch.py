"""torch.utils.data.DataLoader, with persistent workers."""

import torch
from torch.utils import data

from benchmarks import workloads as w
from benchmarks.loaders import plain


class Mapped(data.Dataset):
    def __init__(self, work):
        self.fn, self.count = work.fn, work.count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.fn(index)


class SplitByHand(data.IterableDataset):
    """Each worker makes batches from its own share of the files."""

    def __init__(self, paths, make_batches):
        self.paths, self.make_batches = paths, make_batches

    def __iter__(self):
        worker = data.get_worker_info()
        return self.make_batches(self.paths[worker.id :: worker.num_workers])


def build(work, variant, loader=data.DataLoader):
    options = {"num_workers": work.workers, "persistent_workers": True}
    if work.shape == "text":
        files = SplitByHand(w.source_files(), lambda paths: plain.text_batches(paths, work.batch))
        return loader(files, batch_size=None, **options).__iter__
    if work.shape == "table":
        rows = data.TensorDataset(*map(torch.from_numpy, w.table()))
        return loader(rows, batch_size=work.batch, shuffle=True, **options).__iter__
    return loader(Mapped(work), batch_size=work.batch, **options).__iter__
