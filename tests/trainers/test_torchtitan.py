"""The loader for torchtitan, through torchtitan's own config, collator and microbatch classes."""

import doctest
import inspect
import json
import sys
from dataclasses import replace
from itertools import islice

import pytest
import tokenizers
import torch
from torch.distributed import checkpoint as dcp

from mploader import Dataset, text
from mploader.cli.state_files import read_job_state
from mploader.cli.trace import trace
from mploader.runtime.session import Session
from support.docstrings import GIVEN_NAMES, faults_of, public_names
from support.ranks import torchrun
from support.titan import (
    BaseDataLoader,
    DataLoader,
    HuggingFaceTokenizer,
    TokenizedTrainingMicrobatch,
)
from trainers import titan_scenario
from trainers.titan_scenario import LANES, STEPS, build, rows

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def inputs(loader, count=None):
    return [batch.input.tolist() for batch in islice(loader, count)]


def documents_in(batch):
    real = ~batch.padding_mask
    starts = (batch.positions[real] == 0).nonzero()[1:, 0]
    fields = (batch.input, batch.labels, batch.positions)
    return zip(*([part.tolist() for part in each[real].tensor_split(starts)] for each in fields))


@pytest.mark.parametrize(("tokens", "lanes"), [(32, None), (12, None), (35, 4)])
def test_one_pass_has_each_document_with_its_next_tokens(tokens, lanes):
    firsts = []
    for batch in build(tokens=tokens, lanes=lanes, repeat=False):
        assert type(batch) is TokenizedTrainingMicrobatch
        assert {each.shape for each in batch.to_input_dict("cpu").values()} == {(tokens,)}
        assert batch.input.dtype == batch.labels.dtype == batch.positions.dtype == torch.int64
        documents = list(documents_in(batch))
        for ids, labels, positions in documents:
            assert ids == [ids[0] + 1000 * place for place in range(2 + ids[0] % 9)]
            assert (labels, positions) == ([*ids[1:], -100], list(range(len(ids))))
            firsts.append(ids[0])
        assert (batch.labels[batch.padding_mask] == -100).all()
        assert batch.loss_token_counts == sum(len(ids) - 1 for ids, _, _ in documents)
    assert sorted(firsts) == list(range(1, 200))


def test_limits_of_documents_and_depths_of_prediction():
    loader = build(max_num_documents=5, num_mtp_layers=1)
    assert loader.max_num_documents == 5
    for batch in islice(loader, 30):
        sizes = [len(ids) for ids, _, _ in documents_in(batch)]
        assert len(sizes) <= 5
        assert batch.loss_token_counts.tolist() == [sum(sizes) - n * len(sizes) for n in (1, 2)]


def test_the_config_is_logged_and_copied_as_torchtitan_does():
    config = DataLoader.Config(dataset=rows, lanes=4, loader_options={"on_change": "continue"})
    assert isinstance(config, BaseDataLoader.Config)
    assert json.loads(json.dumps(replace(config, repeat=False).to_dict()))["lanes"] == 4
    # test_surface.py would have to import torchtitan to pin these.
    defaults = {"lanes": None, "allow_uneven": False, "repeat": True, "seed": 0, "workers": None}
    assert DataLoader.Config(dataset=rows).to_dict().items() >= defaults.items()


def test_it_repeats_in_new_orders_and_goes_on_where_it_stopped():
    once, loader = inputs(build(repeat=False)), build()
    start = loader.state_dict()
    stream = inputs(loader, 3)
    loader.load_state_dict({})
    stream += inputs(loader, 2 * len(once))
    assert stream[: len(once) - 1] == once[:-1]
    assert once[0] not in stream[1:]
    loader.load_state_dict(start)
    assert inputs(loader, 3) == stream[:3]


@pytest.fixture(scope="module")
def saved_by_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchtitan")
    torchrun(2, titan_scenario.__file__, cwd=folder, timeout=300)
    return folder


@pytest.mark.timeout(330)
def test_it_resumes_on_other_numbers_of_ranks(saved_by_two_ranks):
    for lanes in LANES:
        rest = inputs(build(lanes=lanes), 2 * STEPS + 60)[2 * STEPS :]
        for size in (1, 2, 4):
            for rank in range(size):
                loader = build(rank, size, lanes=lanes)
                dcp.load(
                    {"dataloader": loader}, checkpoint_id=saved_by_two_ranks / f"lanes-{lanes}"
                )
                assert inputs(loader, 60 // size) == rest[rank::size], (lanes, size, rank)


@pytest.mark.timeout(330)
def test_its_checkpoint_is_traced(saved_by_two_ranks):
    for lanes in LANES:
        saved = read_job_state(str(saved_by_two_ranks / f"lanes-{lanes}"))
        target = Session.of(build(lanes=lanes).loader)
        traced = trace(target, False, saved, None, range(3, 4), lambda origin: origin.value)
        expected = inputs(build(lanes=lanes), 2 * (STEPS + 4))[-2:]
        assert [set(each.origins) for each in traced.elements] == [
            {token % 1000 for token in tokens} - {0} for tokens in expected
        ]


def test_torchtitans_tokenizer_with_a_chat_template_works_in_workers(tmp_path):
    words = {word: number for number, word in enumerate(["<s>", "</s>", "a", "b"])}
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    own.save(str(tmp_path / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = HuggingFaceTokenizer.Config().build(tokenizer_path=str(tmp_path))

    def dataset(tokenizer, length):
        return Dataset.from_source(["a b b"]).map(text.Tokenize(tokenizer)).pack(length)

    loader = build(tokens=5, tokenizer=tokenizer, dataset=dataset, workers=1)
    assert inputs(loader, 2) == [tokenizer.encode("a b b", add_bos=True, add_eos=True)] * 2
    loader.close()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"size": 2, "repeat": False}, "pass repeat=True"),
        ({"repeat": False, "dataset": lambda *given: rows(*given).repeat()}, "never ends"),
        ({"dataset": lambda *given: rows(*given).lanes(2)}, r"Config\(lanes="),
        ({"dataset": lambda *given: rows(*given).batch(4)}, "with no batch"),
        ({"dataset": lambda *given: rows(None, 64)}, "more than 16 tokens"),
        ({"dataset": lambda *given: []}, "not list"),
        ({"max_num_documents": 1}, "at least 2"),
        ({"max_num_documents": 2, "dataset": lambda *given, **_: rows(*given)}, "max_segments"),
    ],
)
def test_mistakes_are_refused_with_advice(options, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        inputs(build(**options), 5)


def test_the_reference_covers_it_with_examples_that_run():
    names = public_names(sys.modules["mploader.torchtitan"])
    names = [*names, ("mploader.torchtitan.DataLoader.Config", DataLoader.Config)]
    assert [fault for path, value in names for fault in faults_of(path, value)] == []
    failed, tried = doctest.testmod(inspect.getmodule(DataLoader), globs=dict(GIVEN_NAMES))
    assert tried and not failed
