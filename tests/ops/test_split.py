"""Which samples `split` puts into which part."""

import json
import zlib
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest

from mploader import CheckpointError, Dataset, Loader
from support import by_old_rules, read

OLD, NEW = list(range(0, 2000, 2)), sorted([*range(0, 2000, 2), *range(1, 2000, 100)])


def path(root, n):
    return f"{root}/{'ab'[n % 2]}/{n}.jpg"  # The added ones are in a folder of their own.


def written(file, lines):
    file.write_text("".join(f"{line}\n" for line in lines))
    return file


def images(ns, root):
    for n in ns:
        Path(path(root, n)).parent.mkdir(exist_ok=True)
        Path(path(root, n)).write_text(str(n))
    return root


def stored(ns, root):
    rows = Dataset.from_source([{"kind": "cat", "n": n, "text": f"no. {n}"} for n in ns])
    rows.save(root / "store", workers=0)
    return Dataset.load(root / "store").map(lambda row: row["n"])


def stem(path, *_):
    return int(Path(path).stem)


SOURCES = {
    "paths": lambda ns, root: Dataset.from_source([path(root, n) for n in ns]).map(stem),
    "pairs": lambda ns, root: Dataset.from_source([(Path(path(root, n)), 0) for n in ns]).map(stem),
    "slices": lambda ns, root: Dataset.from_tensor_slices(
        (["cat"] * len(ns), np.array([path(root, n) for n in ns]))
    ).map(lambda _, path: stem(path)),
    "list_files": lambda ns, root: Dataset.list_files(images(ns, root) / "*/*").map(stem),
    "images": lambda ns, root: Dataset.from_image_folder(images(ns, root), decode=False).map(
        lambda row: int(row["image"])
    ),
    "text": lambda ns, root: Dataset.from_text(written(root / "a.txt", ns)).map(int),
    "jsonl": lambda ns, root: Dataset.from_jsonl(
        written(root / "a.jsonl", (json.dumps({"text": str(n)}) for n in ns))
    ).map(lambda row: int(row["text"])),
    "store": stored,
    "joined": lambda ns, root: (
        SOURCES["paths"](ns[:300], root)
        .concatenate(SOURCES["pairs"](ns, root).skip(300))
        .enumerate()
        .map(lambda _, n: n)
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_added_samples_and_another_root_move_few_others(name, tmp_path):
    (old := tmp_path / "old").mkdir(), (new := tmp_path / "new").mkdir()
    train, _ = map(set, SOURCES[name](OLD, old).split([0.8, 0.2]))
    rest, test = map(list, SOURCES[name](NEW, new).split([0.8, 0.2]))
    assert (len(rest), len(test)) == (816, 204) and sorted(rest + test) == NEW
    assert len(train & set(test)) <= 8


def test_no_map_is_run_and_a_label_is_no_identity():
    Dataset.from_source(["a", "b"]).map(lambda _: 1 / 0).split([1, 1])
    labelled = Dataset.from_tensor_slices((np.arange(90), ["cat", "dog", "eel"] * 30))
    assert all(len({label for _, label in part}) == 3 for part in labelled.split([0.7, 0.3]))


def test_files_of_one_name_are_told_apart_by_their_folders():
    def test_set(root):
        paths = [f"{root}{n}/{side}.png" for n in range(100) for side in ("left", "right")]
        return [each.removeprefix(root) for each in Dataset.from_source(paths).split([150, 50])[1]]

    assert test_set("") == test_set("/mnt/scenes/")
    assert 15 < sum("left" in each for each in test_set("")) < 35


def moved(old, new):
    """The share of the old test set that is trained on once there are more samples."""
    test, (train, _) = set(old.split([0.7, 0.3])[1]), new.split([0.7, 0.3])
    return len(test & set(train)) / len(test)


@pytest.mark.parametrize(("inside", "count"), [("", 100), ("train/", 100), ("train/", 10)])
def test_files_that_reuse_names_move_few_others(inside, count):
    def shards(days):
        paths = [f"/d/{day}/{inside}shard-{n:03}.gz" for day in range(days) for n in range(count)]
        return Dataset.from_source(paths)

    most = 0 if inside else 0.2
    assert moved(shards(1), shards(2)) <= most and moved(shards(2), shards(8)) <= most
    assert count < 32 or moved(shards(1), shards(40)) <= most
    assert list(map(len, shards(4).split([4 * count - 7, 7]))) == [4 * count - 7, 7]


@pytest.mark.parametrize("name", ["{}/rgb/{}.png", "{}/rgb/cam{}.png", "{}/{}/1.wav"])
def test_names_that_are_kinds_do_not_decide_the_part(name):
    def scenes(count):
        return Dataset.from_source([name.format(n, k) for n in range(count) for k in range(4)])

    test = list(scenes(200).split([0.75, 0.25])[1])
    for kind in range(4):
        assert 30 < sum(each.endswith(name.format("", kind)) for each in test) < 70
    assert moved(scenes(200), scenes(400)) < 0.15


@pytest.mark.parametrize("source", ["list_files", "images"])
def test_below_a_given_root_the_whole_path_counts_and_the_root_does_not(source, tmp_path):
    def files(root, days):
        for day, n in product(range(days), range(60)):
            path = tmp_path / root / f"cat/{day}/rgb/{'x' * (n + 1)}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{day} {n}")
        if source == "images":
            rows = Dataset.from_image_folder(tmp_path / root, decode=False)
            return rows.map(lambda row: row["image"])
        return Dataset.list_files(tmp_path / root / "**/*.jpg").map(lambda p: Path(p).read_text())

    assert moved(files("old [1]", 1), files("new", 2)) < 0.25


def test_a_pattern_may_move_and_be_joined_by_others(tmp_path):
    for day, n in product(["mon", "copy", "fri"], range(20)):
        (tmp_path / day).mkdir(exist_ok=True)
        (tmp_path / day / f"{n}.txt").touch()
    files = lambda *days: Dataset.list_files([tmp_path / day / "*" for day in days]).map(stem)
    assert moved(files("mon"), files("copy")) == moved(files("mon"), files("copy", "fri")) == 0


def test_the_root_of_a_url_does_not_count_however_it_is_spelled(tmp_path):
    for root, n in product(["old", "new"], range(40)):
        (tmp_path / root).mkdir(exist_ok=True)
        (tmp_path / root / f"{n}.txt").touch()
    files = lambda root: Dataset.list_files(f"{root}/*").map(stem)
    assert moved(files(tmp_path / "old"), files(f"local://{tmp_path}/new")) == 0


@pytest.mark.parametrize("text", ["<p>{}</b></p>", "no. {} and/or this/that", "{}\n/a/b"])
def test_all_of_a_text_with_slashes_counts(text):
    texts = [text.format(n) for n in range(200)]
    parts = Dataset.from_source(texts).split([0.8, 0.2])
    assert list(parts[1]) == list(Dataset.from_source(texts).split([0.8, 0.2], key=str)[1])


@pytest.mark.parametrize("count", [1, 2, 3, 7, 64, 1000, 1025])
def test_by_index_every_sample_is_in_one_part_and_appended_ones_leave_the_order(count):
    line = [
        n for part in Dataset.range(count).split([count // 3, count - count // 3]) for n in part
    ]
    assert sorted(line) == list(range(count))
    assert [n for n in Dataset.range(3000).split([1.0])[0] if n < count] == line


def test_by_index_a_huge_split_is_even_and_stable():
    def test_set(count):
        return np.array(list(Dataset.range(count).split([count - 2000, 2000])[1]))

    test = test_set(10**15)
    assert len(np.intersect1d(test, test_set(10**15 + 10**13))) > 1950
    for cells in (test % 8, test % 10, test // 10**14):
        counts = np.bincount(cells)
        assert abs(counts - counts.mean()).max() < 60


def test_duplicates_and_groups_stay_together():
    texts = Dataset.from_source([str(n % 700) for n in range(1000)])
    for seed in range(10):
        parts = list(map(list, texts.split([801, 100, 99], seed)))
        assert list(map(len, parts)) == [801, 100, 99]
        assert sum(len(set(part)) for part in parts) == 700
    scans = Dataset.range(1000)
    train, test = scans.split([0.805, 0.195], key=lambda n: (n // 10, "ward"))
    assert abs(len(test) - 195) == 5 and not {n // 10 for n in train} & {n // 10 for n in test}
    assert read(test, 2) == list(
        scans.split([0.805, 0.195], key=lambda n: [int(n) // 10, b"ward"])[1]
    )
    with pytest.raises(ValueError, match="Give fractions"):
        scans.split([805, 195], key=lambda n: n // 10)
    with pytest.raises(ValueError, match="too few identities"):
        scans.split([0.8, 0.2], key=lambda n: 0)
    with pytest.raises(TypeError, match="not None"):
        scans.split([0.8, 0.2], key=lambda n: None)


def test_a_state_is_refused_under_another_key():
    def loader(key):
        return Loader(Dataset.range(50).split([0.5, 0.5], key=key)[0], 0)

    with pytest.raises(CheckpointError, match="split"):
        loader(lambda n: -n).load_state_dict(loader(int).state_dict())


def test_members_never_change():
    """Users' test sets depend on these, and so do states of each format."""
    paths = Dataset.from_source([f"r/{n % 3}/{n // 2}.jpg" for n in range(500)])
    parts = [each.split([0.8, 0.2], 3)[1] for each in (Dataset.range(500), paths)]
    assert [zlib.crc32(" ".join(map(str, part)).encode()) for part in parts] == [
        2461896816,
        610230272,
    ]
    assert list(islice(by_old_rules(Loader(parts[1], 0)), 2)) == ["r/0/234.jpg", "r/0/207.jpg"]


def test_the_other_parts_follow_a_run_that_goes_on_by_the_old_rule():
    parts = lambda seed=0: Dataset.from_source([f"{n}.jpg" for n in range(200)]).split(
        [150, 50], seed
    )
    train, held_out = parts()
    validation, fresh, other = Loader(held_out.batch(50), 0), set(held_out), list(parts(1)[1])
    assert set(next(iter(validation))) == fresh
    trained_on = set(by_old_rules(Loader(train, 0)))
    assert trained_on & fresh
    for seen in (next(iter(validation)), held_out, [held_out[n] for n in range(50)], parts()[1]):
        assert len(trained_on | set(seen)) == 200
    assert list(parts(1)[1]) == other
