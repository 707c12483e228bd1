"""`ignore_errors` loses bad elements, and nothing else."""

import socket
import urllib.error
import urllib.request

import numpy as np
import pytest

import mploader
from mploader import Dataset, Loader
from support import read

texts = Dataset.from_source(["x" if n == 5 else str(n) for n in range(16)])


def parse_all(batch):
    return np.array([int(text) for text in batch])


BATCHES = {
    "batch": lambda: texts.map(int).batch(4),
    "on a stream": lambda: texts.filter(bool).map(int).batch(4),
    "collate": lambda: texts.batch(4, collate=parse_all),
    "map": lambda: texts.batch(4).map(parse_all),
    "flat_map": lambda: texts.batch(4).flat_map(parse_all),
    "interleave": lambda: texts.batch(4).interleave(parse_all, 1),
    "scan": lambda: texts.batch(4).scan(0, lambda _, batch: (0, parse_all(batch))),
    "unbatch": lambda: texts.map(int).batch(4).unbatch(),
    "shapes": lambda: Dataset.range(16).map(lambda n: np.full(1 + (n == 5), n)).batch(4),
    "by size": lambda: texts.batch_by_size(lambda _: 1, 4, collate=parse_all),
    "groups": lambda: texts.group_by_window(lambda _: 0, lambda _, group: parse_all(group), 4),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_whole_batch_is_lost_only_on_request(kind):
    with pytest.raises(mploader.ElementError, match="whole_batches=True"):
        list(BATCHES[kind]().ignore_errors())
    kept = [n for x in BATCHES[kind]().ignore_errors(whole_batches=True) for n in np.ravel(x)]
    assert len(kept) == 12 and 5 not in kept


def test_a_batch_is_replaced_only_on_request():
    batches = texts.map(int).batch(4)
    with pytest.raises(ValueError, match="invalid literal"):
        read(batches.ignore_errors(replace=True), 1)
    assert len(read(batches.ignore_errors(replace=True, whole_batches=True), 1)) == 4


def test_one_element_is_skipped_wherever_it_fails_alone():
    expected = [n for n in range(16) if n != 5]
    assert list(texts.batch(4).unbatch().map(int).ignore_errors()) == expected
    assert list(texts.map(int).batch(1).ignore_errors().unbatch()) == expected
    assert list(texts.map(parse_all, batched=True).ignore_errors()) == expected


def test_a_run_that_stopped_at_a_bad_batch_resumes_with_the_argument():
    with Loader(texts.map(int).batch(4).ignore_errors(), 0) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with Loader(texts.map(int).batch(4).ignore_errors(whole_batches=True), 0) as loader:
        loader.load_state_dict(state)
        assert [batch[0] for batch in loader] == [8, 12]


def refused(_):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(f"http://127.0.0.1:{unheard.getsockname()[1]}/")


def raising(error):
    def fail(_):
        raise error

    return fail


def write_into_bytes(_):
    np.frombuffer(bytes(8))[0] = 1


class ReadTimeout(Exception):
    """As HTTP clients have it."""


@pytest.mark.parametrize(
    "fail",
    [
        refused,
        write_into_bytes,
        raising(ConnectionResetError()),
        raising(TimeoutError()),
        raising(ReadTimeout()),
        raising(urllib.error.HTTPError("url", 503, "busy", {}, None)),
    ],
)
@pytest.mark.parametrize("replace", [False, True])
def test_what_is_not_the_datas_fault_is_raised(fail, replace):
    with pytest.raises((OSError, ValueError, ReadTimeout)) as caught:
        list(Dataset.range(3).map(fail).ignore_errors(replace=replace))
    assert "does not skip it" in caught.value.__notes__[-1]


def test_a_function_can_say_that_a_link_is_dead():
    def fetch(url):
        try:
            return refused(url)
        except OSError:
            raise ValueError(url) from None

    gone = raising(urllib.error.HTTPError("url", 404, "gone", {}, None))
    assert list(Dataset.range(3).map(fetch).ignore_errors()) == []
    assert list(Dataset.range(3).map(gone).ignore_errors()) == []


@pytest.mark.parametrize("source", [Dataset.from_text, Dataset.from_jsonl, Dataset.from_csv])
def test_a_record_that_is_only_too_large_is_raised(source, tmp_path):
    (path := tmp_path / "lines").write_text('"a"\n"b"\n"' + "c" * 200 + '"\n"d"\n')
    with pytest.raises(mploader.SourceError, match="max_record_bytes=100"):
        list(source(str(path), max_record_bytes=100).ignore_errors())
