"""What reading from the Hub asks of it, and with whose token."""

import io
import json
import logging

import pytest
from PIL import Image

from mploader import Dataset, Loader, SourceError, open_file
from support import plain, read
from support.hub import jsonl, parquet

TOKEN = "hf_notARealToken"


def test_plain_paths_take_one_listing_and_are_read_at_its_commit(hub):
    Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "png")
    files = {f"text/{n:03}.txt": f"{n}\n" for n in range(300)}
    files |= {"table/day=1/0.parquet": parquet({"n": [1]}), "pets/cat/a b.png": image.getvalue()}
    first, url = hub.commit("paths/all", files), "hf://datasets/paths/all"
    named = Dataset.from_text(url + "/text/{000..299}.txt")
    assert hub.calls == {"api": 1, "resolvers": 1}
    found = Dataset.from_text(f"{url}/**/00*.txt")
    inner = Dataset.list_files(f"{url}@{first}/text/00*").flat_map(Dataset.from_text)
    assert plain(read(Dataset.from_parquet(f"{url}/table"), 0)) == [{"n": 1, "day": 1}]
    assert Dataset.from_image_folder(f"{url}/pets")[0]["image"].shape == (2, 2, 3)
    with pytest.raises(SourceError, match="it is a folder"):
        Dataset.from_text(f"{url}/text")
    hub.commit("paths/all", {"text/000.txt": "new\n"})
    lines = list(map(str, range(10)))
    assert read(named, 0, 10) == read(found, 0) == read(inner, 1, start_method="fork") == lines
    with open_file(f"{url}/text/000.txt") as file:
        assert file.read() == b"new\n"
    assert hub.calls["api"] == 1
    assert read(Dataset.from_text(f"{url}/text/000.txt"), 0) == ["new"]


def test_signed_urls_are_kept_until_they_expire_and_limits_are_waited_out(hub):
    table = {"n": range(40), "unread": [bytes([n]) * 9000 for n in range(40)]}
    options = {"row_group_size": 10, "compression": "none"}
    hub.commit("requests/signed", {"train.parquet": parquet(table, **options)})
    dataset = Dataset.from_hub("requests/signed", columns=["n"])
    hub.reset()
    with Loader(dataset, 0, retries=1) as loader:
        assert [row["n"] for row in loader] == list(range(40))
        assert hub.calls["resolvers"] == 0 and hub.calls["store"] >= 4
        hub.signature += 1
        hub.limit("resolvers", after=0)
        assert [row["n"] for row in loader] == list(range(40))
        assert hub.calls["expired"] and hub.calls["limited"] and not hub.calls["api"]


@pytest.mark.parametrize(("kind", "advice"), [("gated", "Ask for access"), ("private", "private")])
def test_the_token_goes_to_the_hub_alone(kind, advice, hub, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    hub.commit(repo := f"token/{kind}", {"train.jsonl": jsonl([{"n": 1}])})
    getattr(hub, kind)[repo] = TOKEN
    with pytest.raises(SourceError, match=f"{advice}.*hf auth login"):
        Dataset.from_hub(repo)
    given = Dataset.from_jsonl(f"hf://datasets/{repo}/*", storage_options={"token": TOKEN})
    assert read(given, 0) == [{"n": 1}]
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}2")
    with pytest.raises(SourceError, match=f"{advice}.*your token") as refusal:
        Dataset.from_hub(repo)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Loader(Dataset.from_hub(repo), 1, start_method="fork") as loader:
        assert list(loader) == [{"n": 1}]
        shown = repr(refusal.value) + json.dumps(loader.state_dict()) + str(loader.stats())
    assert TOKEN not in shown + caplog.text
    assert hub.calls["store"] and not hub.tokens_at_store


def test_a_missing_dataset_and_a_wrong_name(hub):
    with pytest.raises(SourceError, match="no such repository"):
        Dataset.from_hub("org/nonesuch")
    with pytest.raises(ValueError, match="org/dataset"):
        Dataset.from_hub("hf://datasets/org/web")


def test_offline_it_reads_what_the_cache_has_and_asks_for_nothing(hub, monkeypatch, tmp_path):
    from huggingface_hub import constants

    hub.commit("requests/offline", {f"{n}.jsonl": jsonl([{"n": n}]) for n in range(3)})
    rows = read(Dataset.from_hub("requests/offline"), 0, cache_dir=tmp_path)
    hub.commit("requests/offline", {"README.md": "A later commit leaves the files in the cache."})
    Dataset.from_hub("requests/offline")
    hub.reset()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    dataset = Dataset.from_hub("requests/offline")
    assert read(dataset, 0, cache_dir=tmp_path) == rows
    for refused in (lambda: read(dataset, 0), lambda: Dataset.from_hub("requests/unseen")):
        with pytest.raises(SourceError, match="HF_HUB_OFFLINE"):
            refused()
    assert not hub.calls
