"""Transparency, ranges of values, odd headers and large images."""

import io
import random
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from mploader import SourceError
from mploader.sources.formats.images import pixels
from mploader.vision import CenterCrop, decode_image
from support.resizer import needs_resizer


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def row(values, dtype=np.uint8):
    return Image.fromarray(np.array([values], dtype))


DRAWINGS = {
    "RGBA": lambda: encoded(row([[0, 0, 0, 0], [0, 0, 0, 255]]), "png"),
    "LA": lambda: encoded(row([[0, 0], [0, 255]]), "png"),
    "webp": lambda: encoded(row([[0, 0, 0, 0], [0, 0, 0, 255]]), "webp", lossless=True),
    "gif": lambda: encoded(row([9, 0]).convert("P"), "gif", transparency=9),
    "a clear grey": lambda: encoded(row([9, 0]), "png", transparency=9),
    "a clear colour": lambda: encoded(row([[9] * 3, [0] * 3]), "png", transparency=(9, 9, 9)),
    "16 bits": lambda: encoded(row([9, 0], np.uint16), "png", transparency=9),
}


@pytest.mark.parametrize("kind", DRAWINGS)
@pytest.mark.parametrize("tile", [1, 99])
def test_transparency_is_laid_on_white(kind, tile, monkeypatch):
    monkeypatch.setattr(pixels, "_TILE_PIXELS", tile)
    data = DRAWINGS[kind]()
    assert decode_image(data).tolist() == [[[255] * 3, [0] * 3]]
    assert decode_image(data, mode="L").tolist() == [[[255], [0]]]
    assert decode_image(data, mode="RGBA")[0, :, 3].tolist() == [0, 255]


def test_half_transparency_is_blended():
    assert decode_image(encoded(row([[0, 100, 255, 128]]), "png")).tolist() == [[[127, 177, 255]]]


@pytest.mark.parametrize("odd", [1.01, 1.5, 300, 1e30, np.inf, -0.01, -9999, np.nan])
def test_one_pixel_does_not_decide_the_scale(odd):
    for most in (1, 255):
        values = np.linspace(0, most, 64)
        data = encoded(row([*values, odd * most], np.float32), "tiff")
        assert np.abs(decode_image(data)[0, :64, 0] - values * 255 / most).max() <= 0.51
    data = encoded(row([*range(256), 256], np.int32), "tiff")
    assert decode_image(data)[0, :, 0].tolist() == [*range(256), 255]


@pytest.mark.parametrize(("low", "high"), [(0, 3.5), (-1, 1), (0, 3000.5)])
def test_floats_of_no_usual_range_are_stretched(low, high):
    levels = decode_image(encoded(row(np.linspace(low, high, 500), np.float32), "tiff"))[0, :, 0]
    assert np.abs(levels - np.linspace(0, 255, 500)).max() < 2


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_a_deep_image_takes_little_more_memory_than_its_result(dtype, monkeypatch):
    monkeypatch.setattr(pixels, "_TILE_PIXELS", 1 << 14)
    monkeypatch.setattr(pixels, "_SAMPLED_SIDE", 128)
    levels = np.random.default_rng(0).integers(256, size=(999, 1001))
    data = encoded(Image.fromarray((levels * 257).astype(dtype)), "tiff")
    tracemalloc.start()
    try:
        result = decode_image(data)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * result.nbytes
    finally:
        tracemalloc.stop()
    assert (result == levels[..., None]).all()


@pytest.fixture(scope="module")
def ramp():
    return Image.fromarray(np.indices((48, 64, 3)).sum(0).astype(np.uint8) * 2)


@needs_resizer
@pytest.mark.seeds(2)
def test_a_jpeg_with_an_odd_header_is_decoded_if_pillow_does(ramp, seed):
    rng, plain, decoded = random.Random(seed), encoded(ramp, "jpeg"), 0
    tables = plain.index(b"\xff\xdb")
    inserts = [b"\xff", b"\xff\xff\xff", b"\0", b"\xff\0\0\2", b"\xff\xd0", b"\xff\xe0\0\2"]
    inserts += [b"\xff\xe2\0\x14ICC_PROFILE\0\2\1abcd", b"\xff\xee\0\x0eAdobe\0d\0\0\0\0\7"]
    files = [plain[:tables] + insert + plain[tables:] for insert in inserts]
    for at in rng.choices(range(2, tables + 5), k=100):
        files.append(plain[:at] + rng.randbytes(1) + plain[at + 1 :])
    for data in files:
        try:
            expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        except (OSError, ValueError, SyntaxError):
            continue
        decoded += 1
        assert np.abs(decode_image(data) - expected.astype(int)).max() <= 2
        assert np.abs(CenterCrop(8, 8)(data) - CenterCrop(8, 8)(expected).astype(int)).mean() < 3
    assert decoded > 50
    with pytest.raises(SourceError, match="truncated"):
        decode_image(files[3][:-40])


@needs_resizer
def test_every_way_to_an_image_turns_it_upright(ramp):
    tags = Image.Exif()
    tags[0x0112] = 6
    crop, expected = CenterCrop((64, 48)), np.rot90(np.asarray(ramp), -1).astype(int)
    files = [encoded(ramp, kind, exif=tags) for kind in ("jpeg", "png", "webp", "tiff")]
    for data in [*files, encoded(ramp, "jpeg", xmp=b'<x tiff:Orientation="6"/>')]:
        for image in (decode_image(data), crop(data), crop(Image.open(io.BytesIO(data)))):
            assert np.abs(image - expected).mean() < 3


@needs_resizer
def test_the_dicts_of_hugging_faces_image_columns(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := DRAWINGS["RGBA"]())
    for image in [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(path)}]:
        assert np.array_equal(decode_image(image), decode_image(data))
        assert np.array_equal(CenterCrop(1)(image), CenterCrop(1)(data))
    with pytest.raises(TypeError, match='a value for "bytes" or "path"'):
        decode_image({"bytes": None, "path": None})
    with pytest.raises(TypeError, match="pass the field that holds them"):
        decode_image({"jpg": data})
