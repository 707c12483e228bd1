"""video: a clip of 16 frames, at a stride of 4, from each of many 720p H.264 files, scaled to 224.

video-keyframes and video-transcoded have the first job's pipeline as their peer, so their ratios
are the gains from `keyframes=True` and from `transcode`.
"""

import shutil
from functools import partial
from itertools import islice

import numpy as np

from benchmarks.jobs.job import WORKERS, Job, epochs_of, folder_of

FILES, BATCH = 32, 2
FRAMES, STRIDE, HEIGHT, WIDTH = 16, 4, 224, 398
SPAN = (FRAMES - 1) * STRIDE + 1
RATE, SHOTS = 30, [(130, 70, 100), (90, 210)]
"""Of each original, the frames between its cuts. x264 starts a group of pictures at each."""
BITS = 9
"""Each frame shows its number in a corner, so that the clips of two loaders can be compared."""


def shot(photo, other, length, rng):
    """A camera that pans and zooms over one photograph, while a part of the other passes by."""
    from PIL import Image

    (left, top), zoom = rng.uniform(0, 40, 2), rng.uniform(0.4, 0.8)
    passer = other.resize((480, 320))
    for frame in range(length):
        x, y, width = left + 0.4 * frame, top + 0.1 * frame, 560 - zoom * frame
        picture = photo.resize(
            (1280, 720), Image.Resampling.BILINEAR, (x, y, x + width, y + width * 9 / 16)
        )
        picture.paste(passer, (4 * frame, 300 + round(60 * np.sin(frame / 15))))
        yield np.asarray(picture)


def write_original(number, path):
    """Ten seconds, with a sensor's noise, and all of x264's settings at their defaults."""
    import av
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(number)
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    pictures = (
        picture
        for cut, length in enumerate(SHOTS[number], number)
        for picture in shot(photos[cut % 2], photos[1 - cut % 2], length, rng)
    )
    noise = rng.normal(0, 2.5, (1440, 1280)).round().astype(np.int16)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, width=1280, height=720)
        stream.thread_type = "FRAME"  # As the ffmpeg command has it. PyAV would cut slices.
        for index, picture in enumerate(pictures):
            planes = av.VideoFrame.from_ndarray(picture).to_ndarray(format="yuv420p")
            planes[:720] = (planes[:720] + noise[rng.integers(720) :][:720]).clip(16, 235)
            planes[:32, : 32 * BITS] = np.repeat(16 + 219 * (index >> np.arange(BITS) & 1), 32)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())


def files():
    def write(folder):
        for number in range(FILES):
            if number < len(SHOTS):
                write_original(number, folder / f"{number:02}.mp4")
            else:
                shutil.copy(folder / f"{number % len(SHOTS):02}.mp4", folder / f"{number:02}.mp4")

    return sorted(map(str, folder_of("video", write).iterdir()))


def store():
    """Ten times as many videos, or an epoch would be too short to time."""

    def write(folder):
        from mploader import Dataset, video

        small = [video.transcode(path, size=HEIGHT) for path in files()[: len(SHOTS)]]
        Dataset.range(10 * FILES).map(lambda row: small[row % len(small)]).save(folder / "store")

    return folder_of("video-transcoded", write) / "store"


def ours(keyframes=False, transcoded=False):
    """A clip's cost depends on its start, so each file has the same one in every run and loader."""
    from mploader import Dataset, video

    clip = video.RandomClip(FRAMES, stride=STRIDE, size=HEIGHT, keyframes=keyframes)
    videos = Dataset.load(store()) if transcoded else Dataset.from_source(files())
    clips = videos.enumerate().shuffle().map(lambda number, file: clip(file, generator_of(number)))
    return epochs_of(clips.batch(BATCH))


def generator_of(number):
    return np.random.default_rng(int(number))


class Clips:
    """Seeks to the keyframe before the clip, decodes to its end, and converts only its frames."""

    def __init__(self, is_tuned):
        self.paths, self.is_tuned, self.scaler = files(), is_tuned, None

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        import av

        if self.is_tuned and self.scaler is None:
            self.scaler = av.video.reformatter.VideoReformatter()
        with av.open(self.paths[number]) as container:
            stream = container.streams.video[0]
            if self.is_tuned:
                stream.thread_count = 1  # The workers fill the cores.
            start = int(generator_of(number).integers(stream.frames - SPAN + 1))
            first = stream.start_time + round(start / stream.average_rate / stream.time_base)
            container.seek(first, stream=stream)
            frames = (frame for frame in container.decode(stream) if frame.pts >= first)
            return np.stack([self.scaled(frame) for frame in islice(frames, 0, SPAN, STRIDE)])

    def scaled(self, frame):
        if self.is_tuned:
            return self.scaler.reformat(frame, WIDTH, HEIGHT, "rgb24", threads=1).to_ndarray()
        return frame.to_ndarray(width=WIDTH, height=HEIGHT, format="rgb24")


def with_torch(is_tuned):
    from torch.utils import data

    loader = data.DataLoader(
        Clips(is_tuned), BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True
    )
    return lambda: loader


def tally(batch):
    clips = np.asarray(batch)
    assert clips.dtype == np.uint8 and clips.shape[1:] == (FRAMES, HEIGHT, WIDTH, 3)
    numbers = (clips[:, :, 5, 5 : 10 * BITS : 10, 1] > 128) @ (1 << np.arange(BITS))
    assert (np.diff(numbers) == STRIDE).all()
    return len(clips), int((numbers**2).sum())


_TORCH = {"torch": partial(with_torch, False), "torch, one scaler": partial(with_torch, True)}
JOBS = [
    Job("video", files, {"mploader": ours, **_TORCH}, tally),
    Job(
        "video-keyframes",
        files,
        {"mploader": partial(ours, keyframes=True), "any start": ours},
        tally,
        same_data=False,
    ),
    Job(
        "video-transcoded",
        store,
        {"mploader": partial(ours, transcoded=True), "originals": ours},
        tally,
        same_data=False,
    ),
]
