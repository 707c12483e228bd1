"""Class folders, looking at them, and training from them."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from mploader import Dataset, Loader, SourceError
from mploader.io.files import File
from mploader.vision import decode_image, find_images
from support import ROOT, python, read, script
from support.resizer import needs_resizer


@pytest.fixture
def root(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6
    for name in ["cat/1.jpg", "fox/1.jpg", "fox/2.jfif", "__MACOSX/cat/1.jpg"]:
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 4)).save(path, "jpeg", exif=tags)
    return tmp_path / "root"


def test_classes_keep_their_labels_and_nothing_need_be_decoded(root):
    paths, labels, classes = find_images(root)
    assert (labels.tolist(), classes, paths[2]) == (
        [0, 1, 1],
        ["cat", "fox"],
        str(root / "fox/2.jfif"),
    )
    (root / "dog").mkdir()
    with pytest.raises(SourceError, match="pass classes="):
        find_images(root)
    names = ["ant", "fox", "dog", "cat"]
    assert find_images(root, names).labels.tolist() == [1, 1, 3]
    rows = read(Dataset.from_image_folder(root, classes=names, decode=False), 1)
    assert rows == [
        {"image": (root / "cat/1.jpg").read_bytes(), "label": label} for label in (1, 1, 3)
    ]


def test_images_are_upright_unless_that_is_turned_off(root):
    assert [row["image"].shape for row in read(Dataset.from_image_folder(root), 1)] == [
        (8, 4, 3)
    ] * 3
    assert Dataset.from_image_folder(root, upright=False)[0]["image"].shape == (4, 8, 3)


def names(root, **options):
    """What both listings give, here and through a URL."""
    found = [Path(path).relative_to(root).as_posix() for path in find_images(root, **options).paths]
    files = [(root / name).read_bytes() for name in found]
    archive = shutil.make_archive(root.parent / "all", "zip", root.parent, root.name)
    for where in (root, f"zip://{root.name}::{archive}"):
        rows = Dataset.from_image_folder(where, decode=False, **options)
        assert [row["image"] for row in rows] == files
    return found


def test_an_image_is_found_whatever_its_name(tmp_path):
    kinds = {"a.JPE": "jpeg", "b.jpg_large": "jpeg", "c": "png", "d.php": "webp", "e.tga": "tga"}
    (folder := tmp_path / "root" / "cat").mkdir(parents=True)
    for level, (name, kind) in enumerate((kinds | {".f.png": "png"}).items()):
        Image.new("L", (4, 4), 40 * level).save(folder / name, kind, lossless=True)
    for name, content in [("LICENSE", b"BM is no bitmap"), ("_SUCCESS", b""), ("a.json", b"{}")]:
        (folder / name).write_bytes(content)
    assert names(folder.parent) == [f"cat/{name}" for name in kinds]
    levels = [row["image"][0, 0, 0] for row in Dataset.from_image_folder(folder.parent)]
    assert levels == [0, 40, 80, 120, 160]
    assert names(folder.parent, extensions=["jpe", ""]) == ["cat/a.JPE", "cat/c"]


def test_annotations_are_not_opened(root, monkeypatch):
    for name in ["1.txt", "1.JSON", "1.xml", "1.caption", "1.unknown"]:
        (root / "cat" / name).write_text("a cat")
    opened, read_ranges = [], File.read_ranges
    monkeypatch.setattr(
        File, "read_ranges", lambda file, *spans: opened.append(file) or read_ranges(file, *spans)
    )
    assert len(find_images(root).paths) == 3
    assert [Path(file.path).name for file in opened] == ["1.unknown"]


def test_images_outside_the_classes_are_left_out_only_on_request(root):
    for find in (find_images, Dataset.from_image_folder):
        with pytest.raises(SourceError, match=r"\['cat'\].* not among the classes.*only_classes"):
            find(root, classes=["Cat", "fox"])
    assert names(root, classes=["fox"], only_classes=True) == ["fox/1.jpg", "fox/2.jfif"]
    shutil.copy(root / "cat/1.jpg", root / "download")
    with pytest.raises(SourceError, match=r"no class folder: \['download'\].*only_classes"):
        find_images(root)
    assert len(names(root, only_classes=True)) == 3


HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [("3.HEIC", HEIC, "pillow-heif"), ("3", HEIC, "pillow-heif"), ("3.nef", b"MM\0*", "Convert")],
    ids=["heic", "heic by content", "raw"],
)
def test_photographs_that_cannot_be_decoded_are_named(root, name, content, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (root / "fox" / name).write_bytes(content)
    for find in (find_images, Dataset.from_image_folder):
        with pytest.raises(SourceError, match=rf"{advice}.*extensions=\['.jfif', '.jpg'\]"):
            find(root)
    assert len(names(root, extensions=[".jfif", ".jpg"])) == 3
    assert names(root, classes=["fox"], extensions=[Path(name).suffix]) == [f"fox/{name}"]


@pytest.mark.parametrize("workers", [0, 1])
def test_ignore_errors_skips_no_sound_image(tmp_path, workers, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("notes", "x" * (2 << 20), zip=True)
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "cat/good.png")
    (tmp_path / "cat/junk.png").write_bytes(b"junk")
    path = tmp_path / "cat/other.jpg"

    def counts(**options):
        encoded = Dataset.from_image_folder(tmp_path, decode=False)
        decoded = encoded.map(lambda row: decode_image(row["image"]))
        for images in (Dataset.from_image_folder(tmp_path), decoded):
            with Loader(images.ignore_errors(**options), workers, start_method="fork") as loader:
                try:
                    yield len(list(iter(loader)))
                except SourceError as error:
                    yield str(error)

    for side, kind, options, limit in [
        (15, "jpeg", {}, "MAX_IMAGE_PIXELS"),
        (15, "png", {}, "MAX_IMAGE_PIXELS"),
        (4, "png", {"pnginfo": notes}, "MAX_TEXT_CHUNK"),
    ]:
        Image.new("RGB", (side, side)).save(path, kind, **options)
        assert all(limit in error for error in counts())
        assert list(counts(too_large=True)) == [1, 1]
    path.write_bytes(HEIC)
    assert all("pip install pillow-heif" in error for error in counts(too_large=True))


def test_show_prints_fields_and_writes_a_page_in_which_text_stays_text(tmp_path):
    job = """
        import io, numpy as np
        from PIL import Image
        from mploader import Dataset
        Image.new("RGB", (9, 9)).save(file := io.BytesIO(), "png")
        row = {"<b>": "<script>[red]\\x1b[2J", "chw": np.zeros((3, 8, 8), "f4"), "png": file.getvalue()}
        data = Dataset.from_source([row | {"cut": file.getvalue()[:40]}] * 6, name="<i>").batch(2)
    """
    script(tmp_path, job, "job.py")
    output = python(
        "-m", "mploader", "show", "job.py:data", "--count=2", "--html=a.html", cwd=tmp_path
    ).stdout
    assert "Element 1" in output and "Element 2" not in output and "(2, 3, 8, 8)" in output
    assert "[red]" in output and "\x1b" not in output
    page = (tmp_path / "a.html").read_text()
    assert page.count("<img") == 8 and page.count("cannot be shown") == 4
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page


def test_a_notebook_shows_the_ops_without_running_them():
    table = (
        Dataset.from_tensor_slices({"<x>": np.zeros((9, 2))}, name="<i>")
        .filter(lambda _: 1 / 0)
        .batch(4)
    )
    html = table._repr_html_()
    assert (
        "&lt;i&gt;" in html
        and ">4</td>" in html
        and "shape=(None, 2)" in html
        and "<x>" not in html
    )
    assert "indexed, 3 elements" in Dataset.range(3)._repr_html_()


@needs_resizer
def test_the_example_learns_on_two_ranks_and_counts_each_test_picture_once(tmp_path):
    example = ROOT / "examples" / "train_images.py"
    python(example, "--write", tmp_path / "pictures")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = python(
        *launcher, example, tmp_path / "pictures", env={"GLOO_SOCKET_IFNAME": "lo"}
    ).stdout
    right, sound, corrupt = (int(word.strip(",")) for word in output.split() if word[0].isdigit())
    assert sound + corrupt == 96 and corrupt and right > 0.9 * sound
