"""`Tokenize` on the libraries that need no framework, and tokenizers on their way to workers."""

import json
import os
import pickle
import sys

import jinja2
import numpy as np
import pytest
import tiktoken
from tokenizers import Tokenizer, models, processors

from mploader import Dataset, ElementError, ElementTypeError, text
from support import plain, python, read
from support.tokenizing import BOS, END, EOS, SPECIAL, TitanLike, sentences, small_bpe

TEXTS = sentences(20)


def ids(tokenize, row):
    (array,) = tokenize(row).values()
    assert array.dtype == np.int32
    return array.tolist()


def framed(template):
    tokenizer = small_bpe()
    special = list(zip(SPECIAL, range(len(SPECIAL))))
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    return tokenizer


def bytes_of(special=None):
    ranks = {bytes([n]): n for n in range(256)} | {b"th": 256}
    special = {"<|endoftext|>": 257} if special is None else special
    return tiktoken.Encoding(
        "bytes", pat_str=r"\s?\S+|\s", mergeable_ranks=ranks, special_tokens=special
    )


def test_importing_it_loads_no_library():
    code = "import sys; from mploader import text; print(*sys.modules)"
    loaded = python("-c", code).stdout.split()
    assert not {"torch", "transformers", "tokenizers", "tiktoken", "jinja2"} & set(loaded)


def test_each_library_gives_its_own_ids_and_an_eos():
    bpe, encoding = small_bpe(), bytes_of()
    for each in TEXTS:
        assert ids(text.Tokenize(bpe), {"text": each}) == [*bpe.encode(each).ids, EOS]
        assert ids(text.Tokenize(encoding, "body"), {"body": each}) == [*encoding.encode(each), 257]
        assert ids(text.Tokenize(TitanLike()), each) == [BOS, *bpe.encode(each).ids, EOS]
    assert text.token_count(text.Tokenize(encoding)("the")) == 3


@pytest.mark.parametrize(
    ("template", "eos", "before", "after"),
    [
        ("$A", False, [], []),
        ("$A", 0, [], [0]),
        ("<s> $A", True, [BOS], [EOS]),
        ("<s> $A", False, [BOS], []),
        ("<s> $A <|endoftext|>", True, [BOS], [EOS]),
        ("<s> $A <|endoftext|>", EOS, [BOS], [EOS]),
        ("<s> $A <|endoftext|>", False, [BOS], [EOS]),
        ("$A <|endoftext|>", np.int64(END), [], [END]),
        ("<|endoftext|> $A", True, [EOS], [EOS]),
    ],
)
def test_a_document_ends_once(template, eos, before, after):
    tokenize = text.Tokenize(framed(template), eos=eos)
    assert ids(tokenize, TEXTS[0]) == [*before, *small_bpe().encode(TEXTS[0]).ids, *after]
    assert ids(tokenize, "") == before + after


@pytest.mark.parametrize("special", [{}, {"<|endoftext|>": 257, "</s>": 258}])
def test_an_end_token_is_not_guessed_among_none_or_several(special):
    with pytest.raises(ValueError, match="as eos, or eos=False"):
        text.Tokenize(bytes_of(special))
    assert ids(text.Tokenize(bytes_of(special), eos=258), "a") == [97, 258]


def test_a_tokenizers_own_truncation_and_padding_do_not_apply_and_are_left_alone():
    tokenizer = small_bpe()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tokenize = text.Tokenize(tokenizer, eos=False)
    for each in ("a", "the cat " * 50):
        assert ids(tokenize, each) == small_bpe().encode(each).ids
        assert len(tokenizer.encode(each)) == 4
    assert tokenizer.encode("<s>").ids[0] == BOS


def test_text_that_spells_a_special_token_stays_text_in_workers_too():
    rows = Dataset.from_source(["a<|endoftext|>b", "half \ud83d"])
    for tokenizer, eos in [(small_bpe(), EOS), (bytes_of(), 257)]:
        tokenize = text.Tokenize(tokenizer)
        found = [row["input_ids"].tolist() for row in read(rows.map(tokenize), 1)]
        assert found == [ids(pickle.loads(pickle.dumps(tokenize)), row) for row in rows]
        assert [each.index(eos) + 1 for each in found] == list(map(len, found))
        assert [tokenizer.decode(each[:-1]) for each in found] == [rows[0], "half \ufffd"]


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"content": "a"}, ElementError, r"only \['content'\].*field="),
        ({"text": None}, ElementError, "is null.*filter"),
        ({"text": b"a"}, ElementTypeError, "bytes. Decode"),
        ({"text": ["a", "b"]}, ElementTypeError, "before any batch"),
        (5, ElementTypeError, "got int"),
    ],
)
def test_a_row_without_text_is_an_error_that_can_be_skipped(row, kind, message):
    tokenize = text.Tokenize(bytes_of())
    with pytest.raises(kind, match=message):
        tokenize(row)
    rows = Dataset.from_source([row, "a"]).map(tokenize).ignore_errors()
    assert plain(read(rows, 0)) == [{"input_ids": [97, 257]}]


def test_wrong_arguments():
    for wrong in (len, None, small_bpe().model):
        with pytest.raises(TypeError, match="tokenizer must be"):
            text.Tokenize(wrong)
    with pytest.raises(TypeError, match="eos"):
        text.Tokenize(small_bpe(), eos=None)
    with pytest.raises(ValueError, match="dropout"):
        text.Tokenize(Tokenizer(models.BPE({"a": 0}, [], dropout=0.1)), eos=0)
    with pytest.raises(ElementTypeError, match="tokenise before it"):
        text.token_count({"text": "a"})


def test_names_load_without_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    small_bpe().save(str(tmp_path / "tokenizer.json"))
    assert ids(text.Tokenize(tmp_path / "tokenizer.json"), "") == [EOS]
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": {"content": "<|end|>"}})
    )
    assert ids(text.Tokenize(str(tmp_path)), "") == [END]
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "b1k_base", bytes_of())
    assert ids(text.Tokenize("b1k_base"), "a") == [97, 257]


def test_a_cache_tells_tokenizers_apart_and_finds_an_equal_one(tmp_path):
    def stores(function):
        list(Dataset.from_source(TEXTS).map(function).cache(tmp_path))
        return len(os.listdir(tmp_path))

    def functions():
        larger = small_bpe()
        larger.add_tokens(["cat sat"])
        for tokenizer in (
            small_bpe(),
            larger,
            framed("<s> $A"),
            bytes_of(),
            bytes_of({"</s>": 300}),
        ):
            yield text.Tokenize(tokenizer)
        yield text.Tokenize(small_bpe(), eos=False)
        for template in ("a", "b"):
            yield TitanLike(template).apply_chat_template

    assert list(map(stores, functions())) == list(range(1, 9))
    assert set(map(stores, functions())) == {8}


def test_compiled_templates_and_a_tokenizers_settings_reach_the_workers():
    titan = TitanLike(
        "{% macro say(m) %}<{{ m | shout }}>{% endmacro %}"
        "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}{{ say(m) }}{% endfor %}"
    )
    titan.tokenizer.encode_special_tokens = True
    pages = {"base": "[{% block body %}{% endblock %}]"}
    pages["page"] = "{% extends 'base' %}{% block body %}{{ inner }}{% endblock %}"
    page = jinja2.Environment(loader=jinja2.DictLoader(pages)).get_template("page")

    def render(letters):
        inner = titan.apply_chat_template(list(letters))
        return page.render(inner=inner), len(titan.tokenizer.encode("<s>"))

    assert read(Dataset.from_source(["abc"]).map(render), 1) == [("[<A><B>]", 3)]
