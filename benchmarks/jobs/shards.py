"""shards: tar files of 20 kB samples, shuffled and mixed, and not decoded."""

import io
import random
import tarfile

from benchmarks.jobs.job import WORKERS, Job, epochs_of, folder_of

SHARDS, SAMPLES, BUFFER, BATCH = 8, 5000, 1000, 64


def files():
    def write(folder):
        rng = random.Random(0)
        for shard in range(SHARDS):
            with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
                for key in range(shard * SAMPLES, (shard + 1) * SAMPLES):
                    image = rng.randbytes(rng.randint(15_000, 25_000))
                    for name, content in [("cls", b"%d" % (key % 1000)), ("jpg", image)]:
                        member = tarfile.TarInfo(f"{key:08}.{name}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))

    return sorted(map(str, folder_of("shards", write).iterdir()))


def ours(paths=None):
    from mploader import Dataset

    samples = Dataset.from_tar(paths or files()).shuffle_blocks()
    return epochs_of(samples.shuffle(BUFFER).batch(BATCH).lanes(WORKERS))


def with_webdataset(paths=None):
    import webdataset
    from torch.utils import data

    samples = webdataset.WebDataset(paths or files(), shardshuffle=SHARDS).shuffle(BUFFER)
    batches = samples.to_tuple("__key__", "jpg", "cls").batched(BATCH)
    loader = data.DataLoader(
        batches, batch_size=None, num_workers=WORKERS, persistent_workers=True, collate_fn=tuple
    )
    return lambda: loader


def tally(batch):
    images = batch["jpg"] if isinstance(batch, dict) else batch[1]
    return len(images), sum(len(image) + image[-1] for image in images)


JOBS = [Job("shards", files, {"mploader": ours, "WebDataset": with_webdataset}, tally)]
