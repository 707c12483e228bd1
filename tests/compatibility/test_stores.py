"""Stores that users have written. Those in `stores/` may be added to, never changed.

Running this file as a script writes those that are not there yet.
"""

import shutil
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from mploader import Dataset
from mploader.dataset.dataset import COMPRESSIONS
from support import exact
from support.stored import everything

FOLDER = Path(__file__).with_name("stores")
ELEMENTS = Dataset.range(9).map(lambda n: everything(int(n)))
NUMBERS = (
    Dataset.range(600).filter(bool).shuffle(5).random_map(lambda n, rng: int(n + rng.integers(9)))
)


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
    if not (unfinished := FOLDER / "1-unfinished").exists():
        NUMBERS.save(unfinished, workers=0)
        for name in ("manifest.json", "part-000001.arrow", "part-000002.arrow"):
            (unfinished / name).unlink()
    for lock in [*FOLDER.rglob(".lock"), *FOLDER.rglob(".content-key")]:
        lock.unlink()
