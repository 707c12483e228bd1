"""speech: a manifest of FLAC files at 48 kHz, resampled to 16 kHz, in padded batches of 200 s."""

import json
import os
import random

import numpy as np

from benchmarks.jobs.job import WORKERS, Job, epochs_of, folder_of

FILE_RATE, RATE, BATCH_SECONDS, WINDOW = 48_000, 16_000, 200, 1024
FILES, DISTINCT = 640, 64


def utterance(rng):
    """2 to 14 s of a voice's harmonics, in syllables, over a microphone's noise."""
    times = np.arange(rng.integers(2 * RATE, 14 * RATE) * 3) / FILE_RATE
    phase = 2 * np.pi * np.cumsum(rng.uniform(90, 220) + 30 * np.sin(3 * times)) / FILE_RATE
    voice = sum(np.sin((n * phase).astype(np.float32)) / n for n in range(1, 12))
    return 0.2 * voice * np.sin(7 * times).clip(0) + rng.normal(0, 0.001, len(times))


def manifest():
    def write(folder):
        import soundfile

        rng, durations = np.random.default_rng(0), []
        with open(folder / "manifest.jsonl", "w") as lines:
            for number in range(FILES):
                path = folder / f"{number}.flac"
                if number < DISTINCT:
                    soundfile.write(path, samples := utterance(rng), FILE_RATE)
                    durations.append(len(samples) / FILE_RATE)
                else:
                    os.link(folder / f"{number % DISTINCT}.flac", path)
                row = {"audio": path.name, "duration": durations[number % DISTINCT]}
                print(json.dumps(row), file=lines)

    return folder_of("speech", write) / "manifest.jsonl"


def padded(clips):
    batch = np.zeros((len(clips), max(map(len, clips))), np.float32)
    for row, clip in zip(batch, clips, strict=True):
        row[: len(clip)] = clip
    return batch, np.array(list(map(len, clips)))


def ours():
    from mploader import Dataset, audio

    folder = manifest().parent

    def load(rows):
        return padded([audio.decode_audio(folder / row["audio"], rate=RATE) for row in rows])

    rows = Dataset.from_jsonl(manifest()).shuffle()
    batches = rows.batch_by_size(lambda row: row["duration"], BATCH_SECONDS, collate=load)
    return epochs_of(batches)


class ByDuration:
    """A batch sampler that makes batches as `batch_by_size` does."""

    def __init__(self, durations):
        self.durations = durations

    def __iter__(self):
        order = random.sample(range(len(self.durations)), len(self.durations))
        for start in range(0, len(order), WINDOW):
            batches = [[]]
            for index in sorted(order[start : start + WINDOW], key=self.durations.__getitem__):
                if (len(batches[-1]) + 1) * self.durations[index] > BATCH_SECONDS:
                    batches.append([])
                batches[-1].append(index)
            yield from random.sample(batches, len(batches))


class Clips:
    def __init__(self, paths, read):
        self.paths, self.read = paths, read

    def __getitem__(self, index):
        import soxr

        return soxr.resample(*self.read(self.paths[index]), RATE, "HQ")


def with_torch(read, collate):
    from torch.utils import data

    rows = list(map(json.loads, manifest().read_text().splitlines()))
    loader = data.DataLoader(
        Clips([str(manifest().parent / row["audio"]) for row in rows], read),
        batch_sampler=ByDuration([row["duration"] for row in rows]),
        collate_fn=collate,
        num_workers=WORKERS,
        persistent_workers=True,
    )
    return lambda: loader


def with_plain_torch():
    import soundfile
    import torch

    def collate(clips):
        batch = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, clips)), True)
        return batch, torch.tensor(list(map(len, clips)))

    return with_torch(lambda path: soundfile.read(path, dtype="float32"), collate)


def with_tuned_torch():
    """Spares soundfile its seeks, and pads straight into shared memory, as `default_collate` stacks."""
    import soundfile
    import torch

    class Unseeking(soundfile.SoundFile):
        def seekable(self):
            return False

    def read(path):
        with Unseeking(path) as sound:
            return sound.read(sound.frames, "float32"), sound.samplerate

    def collate(clips):
        lengths = list(map(len, clips))
        zeros = torch.UntypedStorage._new_shared(4 * len(clips) * max(lengths))
        batch = torch.empty(0).set_(zeros).view(len(clips), -1)
        for row, clip in zip(batch.numpy(), clips, strict=True):
            row[: len(clip)] = clip
        return batch, lengths

    return with_torch(read, collate)


def tally(batch):
    samples, lengths = map(np.asarray, batch)
    middles = samples[np.arange(len(samples)), lengths // 2]
    return len(samples), int(lengths.sum() + middles.view(np.uint32).sum())


LOADERS = {
    "mploader": ours,
    "torch": with_plain_torch,
    "torch, padding in shared memory": with_tuned_torch,
}
JOBS = [Job("speech", manifest, LOADERS, tally)]
