"""Decoding and the two crops, beside Pillow."""

import io
import math
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from mploader import Dataset, SourceError
from mploader.vision import CenterCrop, RandomResizedCrop, decode_image
from mploader.vision.decoding import Jpeg
from support import exact, read
from support.resizer import needs_resizer

pytestmark = needs_resizer


@pytest.fixture(scope="module")
def photo():
    """Full of fine detail, which shows any aliasing."""
    return Image.fromarray(load_sample_images().images[0])


def encoded(image, kind="jpeg", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data, mode="RGB"):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    white = Image.new("RGBA", image.size, "white")
    return image if mode == "RGBA" else Image.alpha_composite(white, image).convert(mode)


def distance(ours, theirs):
    assert ours.dtype == np.uint8 and ours.flags.writeable and ours.flags.c_contiguous
    return np.abs(ours.astype(int) - np.asarray(theirs).reshape(ours.shape)).mean()


@pytest.mark.parametrize("factor", [0.5, 1, 1.3, 2, 2.41, 3, 4, 4.82, 6, 8, 9.7, 10])
def test_shrinking_stays_close_to_pillow(photo, factor):
    data, side = encoded(photo.crop((100, 0, 527, 427)), quality=92), int(427 / factor)
    expected = opened(data).resize((side, side), Image.Resampling.BILINEAR)
    whole = RandomResizedCrop(side, (1, 1), (1, 1))
    for image in (data, np.array(opened(data))):
        assert distance(whole(image, np.random.default_rng(0)), expected) < 3
        assert distance(CenterCrop(side, side)(image), expected) < 3


@pytest.mark.parametrize("side", [300, 224, 190, 130, 100, 70, 45])
def test_a_fine_pattern_does_not_alias(side):
    """Rings that get finer outwards, up to two pixels each, so that every frequency is tried."""
    y, x = np.indices((448, 448)) - 223.5
    rings = Image.fromarray(np.uint8(127.5 + 127 * np.cos(np.pi * (x * x + y * y) / 448)))
    data = encoded(rings.convert("RGB"), quality=98)
    expected = opened(data).resize((side, side), Image.Resampling.BILINEAR)
    unfiltered = opened(data).transform(
        (side, side), Image.Transform.EXTENT, (0, 0, 448, 448), Image.Resampling.BILINEAR
    )
    aliasing = distance(np.array(unfiltered), expected)
    assert aliasing > 12
    crop, rng = RandomResizedCrop(side, (1, 1), (1, 1)), np.random.default_rng(0)
    assert distance(crop(np.array(opened(data)), rng), expected) < 0.5
    assert distance(crop(data, rng), expected) < (0.5 if side >= 190 else aliasing / 5)


KINDS = {
    "progressive": lambda photo: encoded(photo, progressive=True),
    "restarts": lambda photo: encoded(photo, restart_marker_rows=1),
    "trailer": lambda photo: encoded(photo, subsampling=0) + b"notes of a camera",
    "grey": lambda photo: encoded(photo.convert("L")),
    "cmyk": lambda photo: encoded(photo.convert("CMYK")),
    "palette": lambda photo: encoded(photo.convert("P"), "png", transparency=bytes([0, 128])),
    "alpha": lambda photo: encoded(photo.convert("RGBA"), "png"),
    "webp": lambda photo: encoded(photo, "webp"),
    "avif": lambda photo: encoded(photo, "avif"),
    "jp2": lambda photo: encoded(photo, "jpeg2000"),
} | {
    f"orientation {tag}": lambda photo, tag=tag: encoded(
        photo, "png" if tag == 3 else "jpeg", exif=exif(tag)
    )
    for tag in range(1, 9)
}


def exif(tag):
    tags = Image.Exif()
    tags[0x0112] = tag
    return tags


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_is_decoded_and_cropped_like_its_pixels(photo, kind):
    data = KINDS[kind](photo.resize((301, 203)))
    for mode in ("RGB", "RGBA", "L"):
        assert distance(decode_image(data, mode=mode), opened(data, mode)) < 0.6
    assert decode_image(data, upright=False).shape == (203, 301, 3)
    pixels, crop = decode_image(data), RandomResizedCrop((40, 30), flip=True)
    for seed in range(8):
        assert distance(*(crop(image, np.random.default_rng(seed)) for image in (data, pixels))) < 3
    assert distance(CenterCrop(50)(data), CenterCrop(50)(pixels)) == 0


@pytest.mark.parametrize("tag", range(1, 9))
def test_a_flip_is_the_exact_mirror_image(photo, tag):
    data = encoded(photo.resize((60, 45)), exif=exif(tag))
    only_for_pillow = data[:2] + b"\xff\xe2\0\x14ICC_PROFILE\0\2\1abcd" + data[2:]
    for image in (data, only_for_pillow, decode_image(data)):
        for seed, width in enumerate([1, 7, 10, 12, 16] * 3):
            plain, flipped = (RandomResizedCrop((9, width), flip=flip) for flip in (False, True))
            expected = plain(image, rng := np.random.default_rng(seed))
            expected = expected[:, ::-1] if rng.random() < 0.5 else expected
            assert distance(flipped(image, np.random.default_rng(seed)), expected) == 0


@pytest.mark.seeds(2)
def test_the_rows_that_are_not_decoded_change_nothing(seed, monkeypatch):
    rng, cases = np.random.default_rng(seed), []
    for _ in range(150):
        noise = Image.fromarray(rng.integers(256, size=(*rng.integers(1, 150, 2), 3), dtype="u1"))
        options = {"subsampling": 3, "progressive": 2, "restart_marker_blocks": 3}
        data = encoded(noise, **{name: int(rng.integers(n)) for name, n in options.items()})
        cases.append((data, int(2 ** rng.uniform(0, 7)), rng.uniform(1, 3)))

    def crops():
        rng = np.random.default_rng(seed)
        return [
            (RandomResizedCrop(side)(data, rng), CenterCrop(side, int(side * zoom))(data))
            for data, side, zoom in cases
        ]

    found, decode = crops(), Jpeg.decode
    monkeypatch.setattr(
        Jpeg, "decode", lambda jpeg, mode, _, *rest, **more: decode(jpeg, mode, None, *rest, **more)
    )
    assert exact(found) == exact(crops())


def test_center_crop_is_torchvisions(photo):
    resized = photo.resize((383, 256), Image.Resampling.BILINEAR)
    assert distance(CenterCrop(224, 256)(np.array(photo)), resized.crop((80, 16, 304, 240))) < 0.5
    assert CenterCrop((2, 5))(np.full((4, 2), 9, np.uint8)).tolist() == [[0, 9, 9, 0, 0]] * 2


@pytest.mark.parametrize(("width", "height"), [(500, 375), (100, 900)])
def test_boxes_have_torchvisions_distribution(width, height):
    from scipy.stats import ks_2samp

    rng, ours, theirs = np.random.default_rng(0), [], []
    while len(theirs) < 3000:
        ours.append(RandomResizedCrop(8)._box(width, height, rng))
        areas, shapes = (
            rng.uniform(0.08, 1, 10) * width * height,
            np.exp(rng.uniform(-1, 1, 10) * math.log(4 / 3)),
        )
        sides = np.rint(np.sqrt([areas * shapes, areas / shapes]).T).astype(int)
        fitting = [
            (rng.integers(width - w + 1), rng.integers(height - h + 1), w, h)
            for w, h in sides
            if w <= width and h <= height
        ]
        theirs.append([*fitting, (0, 383, 100, 133)][0])
    assert (ks_2samp(ours, theirs).pvalue > 0.001).all()


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (np.array([0, 257 * 64, 65535], np.uint16), "png", [0, 64, 255]),
        (np.array([0, 100, 200], np.uint16), "tiff", [0, 0, 1]),
        (np.array([0, 0.25, 1, np.nan], np.float32), "tiff", [0, 64, 255, 0]),
        (np.array([0, 7, 200], np.float32), "tiff", [0, 7, 200]),
        (np.array([-1000, 0, 3000], np.int32), "tiff", [0, 64, 255]),
    ],
)
def test_deep_images_are_scaled(values, kind, expected):
    assert decode_image(encoded(Image.fromarray(values[None]), kind))[0, :, 0].tolist() == expected


def test_bad_images_are_refused_whatever_the_crop(photo):
    data = encoded(photo)
    at = data.index(b"\xff\xc0") + 5
    declaring = lambda side: data[:at] + struct.pack(">HH", side, side) + data[at + 4 :]
    for bad, message in [
        (data[:-2000], "truncated"),
        (b"<html>", "HTML page"),
        (b"junk", "no image.*junk"),
        (b"", "empty"),
        (
            declaring(60_000) + bytes(8 << 20),
            "60,000 x 60,000 pixels, and the limit is 178,956,970",
        ),
        (declaring(9_000), "cannot hold"),
        (declaring(60_000), "cannot hold"),
        (b"P5 99999 99999 255 ", "the limit is"),
    ]:
        for fn in (decode_image, CenterCrop(8)):
            with pytest.raises(SourceError, match=message):
                fn(bad)
    with pytest.raises(TypeError, match="read_bytes"):
        decode_image("a.jpg")
    with pytest.raises(TypeError, match="must be uint8"):
        CenterCrop(2)(np.zeros((3, 9, 9)))


def test_the_same_bytes_at_any_worker_count(photo):
    crops = (
        Dataset.from_tensors(encoded(photo))
        .repeat(12)
        .random_map(RandomResizedCrop(32, flip=True))
        .batch(5)
    )
    assert exact(read(crops, 2)) == exact(list(crops))
