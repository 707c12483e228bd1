"""Class folders, looking at them, and training from them."""

import warnings

import numpy as np
import pytest
from PIL import Image

from mploader import Dataset, SourceError
from mploader.vision import find_images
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


@pytest.mark.filterwarnings("ignore:1 image")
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
        {"image": (root / "cat/1.jpg").read_bytes(), "label": label} for label in (1, 3)
    ]
    with pytest.warns(UserWarning, match=r"\['cat'\] are not among the classes"):
        assert len(find_images(root, ["fox"]).paths) == 2


def test_from_image_folder_says_what_it_leaves_out_or_leaves_unturned(root):
    with pytest.warns(UserWarning, match=r"1 image.* \.jfif .*find_images"):
        images = Dataset.from_image_folder(root)
    with pytest.warns(UserWarning, match="EXIF rotation") as caught:
        assert [row["image"].shape for row in read(images, 1)] == [(4, 8, 3)] * 2
    assert len(caught) == 1
    (root / "fox/2.jfif").unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for upright, shape in [(True, (8, 4, 3)), (False, (4, 8, 3))]:
            assert Dataset.from_image_folder(root, upright=upright)[0]["image"].shape == shape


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
        "&lt;i&gt;" in html and "size=4" in html and "shape=(None, 2)" in html and "<x>" not in html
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
