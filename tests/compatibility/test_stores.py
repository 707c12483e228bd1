"""Stores that users have written. Those in `stores/` may be added to, never changed.

Running this file as a script writes those that are not there yet.
"""

import shutil
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from mploader import Dataset, Loader
from mploader.dataset.dataset import COMPRESSIONS
from support import by_old_rules, exact
from support.stored import everything

FOLDER = Path(__file__).with_name("stores")
ELEMENTS = Dataset.range(9).map(lambda n: everything(int(n)))
NUMBERS = (
    Dataset.range(600).filter(bool).shuffle(5).random_map(lambda n, rng: int(n + rng.integers(9)))
)


def in_lanes():
    files = Dataset.from_text(FOLDER.with_name("fixtures") / "medium-*.txt.gz").shuffle_blocks()
    return files.map(lambda line: int(line.split()[0])).repeat(2).lanes(2)


@pytest.mark.parametrize("compression", ["none", *COMPRESSIONS])
def test_a_store_of_format_1_opens_whole(compression):
    assert exact(list(Dataset.load(FOLDER / f"1-{compression}"))) == exact(list(ELEMENTS))


def test_a_store_of_format_1_in_several_parts_opens_whole():
    assert exact(list(Dataset.load(FOLDER / "1-parts"))) == exact(list(NUMBERS))


def test_an_unfinished_store_of_format_1_goes_on(tmp_path):
    first = shutil.copytree(FOLDER / "1-unfinished", tmp_path / "store") / "part-000000.arrow"
    inode = first.stat().st_ino
    with pytest.raises(FileExistsError, match="no record of the functions"):
        NUMBERS.save(first.parent, workers=0)
    NUMBERS.save(first.parent, workers=0, on_change="continue")
    assert list(Dataset.load(first.parent)) == list(NUMBERS) and first.stat().st_ino == inode


def test_an_unfinished_store_goes_on_by_the_rules_that_began_it(tmp_path):
    store = shutil.copytree(FOLDER / "1-unfinished-lanes", tmp_path / "store")
    in_lanes().save(store, workers=0, on_change="continue")
    assert list(Dataset.load(store)) == list(by_old_rules(Loader(in_lanes(), 0)))


def cached(fn, folder):
    return (
        Dataset.range(9)
        .shuffle(4)
        .map(fn)
        .cache(folder)
        .random_map(lambda n, rng: (n, rng.random()))
    )


def test_a_cache_that_says_nothing_of_its_functions_is_passed_over(tmp_path):
    folder = shutil.copytree(FOLDER / "1-cache", tmp_path / "cache")
    assert list(cached(float, folder)) == list(cached(float, None))
    assert len(list(folder.iterdir())) == 2


if __name__ == "__main__":
    for compression in [None, *COMPRESSIONS]:
        if not (store := FOLDER / f"1-{compression or 'none'}").exists():
            ELEMENTS.save(store, workers=0, compression=compression)
    if not (FOLDER / "1-parts").exists():
        NUMBERS.save(FOLDER / "1-parts", workers=0)
    for name, dataset in [("1-unfinished", NUMBERS), ("1-unfinished-lanes", in_lanes())]:
        if not (FOLDER / name).exists():
            dataset.save(FOLDER / name, workers=0)
            for path in [
                FOLDER / name / "manifest.json",
                *sorted((FOLDER / name).glob("part-*"))[1:],
            ]:
                path.unlink()
    for lock in [*FOLDER.rglob(".lock"), *FOLDER.rglob(".content-key")]:
        lock.unlink()
