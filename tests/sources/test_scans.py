"""How much of a file is read to answer `len`, and what the user is told of it."""

import pytest

from mploader import Dataset, Loader
from mploader.sources.records import file_reader, index


@pytest.fixture
def lines(tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.txt").write_text("line\n" * 10)
    return Dataset.from_text(tmp_path / "*.txt")


@pytest.fixture
def scanned(monkeypatch):
    names, read = [], file_reader.FileReader.read

    def watched(self, *args, **options):
        names.append(self.file.path)
        return read(self, *args, **options)

    monkeypatch.setattr(file_reader.FileReader, "read", watched)
    return names


@pytest.mark.parametrize(
    ("build", "length", "files"),
    [
        (lambda d: d, 50, 5),
        (lambda d: d.shuffle(4).cache().batch(8), 7, 5),
        (lambda d: d.map(str).batch(4).take(4), 4, 2),
        (lambda d: d.repeat().batch(4), -1, 1),
        (lambda d: d.filter(bool).take(4), -2, 0),
        (lambda d: Dataset.sample_from_datasets([d, d]).filter(bool), -2, 0),
        (lambda d: Dataset.sample_from_datasets([d, d]), -2, 1),
        (lambda d: Dataset.sample_from_datasets([d.repeat(), d.repeat()]).take(70), 70, 1),
    ],
)
def test_a_length_scans_only_what_it_depends_on(lines, scanned, build, length, files):
    assert (build(lines).cardinality(), len(set(scanned))) == (length, files)


def test_one_scan_serves_all_uses(lines, scanned):
    assert len(lines) == len(lines.shuffle()) == 2 * len(Loader(lines, 0, world_size=2))
    assert lines.map(str.upper)[49] == "LINE"
    assert len(scanned) == 5


def test_a_slow_scan_says_what_it_does_and_how_to_avoid_it(lines, scanned, monkeypatch, caplog):
    monkeypatch.setattr(index, "SLOW_SCAN_SECONDS", -1)
    assert len(list(iter(lines))) == 50 and not caplog.records
    assert len(list(lines)) == 50
    (message,) = caplog.messages
    assert "from_text is reading all of its 5 file(s), 250 bytes" in message
    assert "iter(dataset)" in message
