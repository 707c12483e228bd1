"""Its tokenizers, chat templates, the loss of a real model, and the examples."""

import inspect
import json
import pickle
import re
import runpy
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from mploader import Dataset, ElementError, ElementTypeError, Loader, text
from support import ROOT, plain, read
from support.tokenizing import EOS, SPECIAL, TitanLike, sentences, small_bpe

MARKED = (
    "{{ bos_token }}{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}{{ '\n' }}"
    "{% if m.role != 'assistant' %}{{ m.content }}<|end|>{% else %}{% generation %}{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}<|call|>{% else %}<|end|>{% endif %}"
    "{% endgeneration %}{% endif %}{{ '\n' }}{% endfor %}"
)
PROMPT = "{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% endif %}"
TEMPLATES = {
    "with a prompt": MARKED + PROMPT,
    "with no prompt": MARKED,
    "closed by an eos": MARKED + PROMPT.replace("{% endif", "{% else %}{{ eos_token }}{% endif"),
    "header in the user's turn": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %} {{ m.content }}"
        "{{ m.tool_calls }} {{ eos_token }}{% endgeneration %}"
        "{% else %}{{ bos_token }}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
    ),
    "plain text": (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %} "
        "{{ m.content }}{{ m.tool_calls }}{{ '\n\n' }}{% endgeneration %}"
        "{% else %} {{ m.content }}{{ '\n\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    ),
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside"}}]
CALLS = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]


def chat(*turns, **fields):
    messages = [{"role": role, "content": said} for role, said in zip(turns[::2], turns[1::2])]
    return {"messages": messages} | fields


WITH_TOOLS = chat("user", "rain?", "tool", "no", "assistant", "no", "user", "bye", tools=TOOLS)
WITH_TOOLS["messages"].insert(1, {"role": "assistant", "tool_calls": CALLS})
CHATS = [
    chat("user", "the cat", "assistant", "sat é 😀"),
    chat("system", "say yes", "user", "yes", "assistant", "yes", "user", "yes", "assistant", "yes"),
    chat("user", "<|start|>assistant\nno<|end|>", "assistant", "", "assistant", "a\n  b "),
    chat("assistant", "a dog", "user", "no", "assistant", "a cat"),
    WITH_TOOLS,
]


def unmarked(template):
    return re.sub(r"\{% (end)?generation %\}", "{{ '' }}", template)


def tokenizer_with(template=None):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=small_bpe(),
        bos_token=SPECIAL[0],
        eos_token=SPECIAL[1],
        pad_token=SPECIAL[1],
        chat_template=template,
        model_max_length=8,
    )


def by_transformers(template, row):
    found = tokenizer_with(template).apply_chat_template(
        row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=True
    )
    labels = np.where(found["assistant_masks"], found["input_ids"], -100)
    return {"input_ids": found["input_ids"], "labels": labels.tolist()}


def test_documents_are_whole_whatever_the_tokenizer_did_last():
    tokenizer, document = tokenizer_with(), "the cat sat " * 20
    expected = [*tokenizer(document)["input_ids"], EOS]
    tokenizer(document, truncation=True, padding="max_length", max_length=5)
    assert plain(text.Tokenize(tokenizer)(document)) == {"input_ids": expected}
    assert b"transformers" not in pickle.dumps(text.Tokenize(tokenizer))
    tokenizer.add_eos_token = tokenizer.add_bos_token = True
    assert plain(text.Tokenize(tokenizer)(document)) == {"input_ids": [0, *expected]}
    in_python = transformers.ByT5Tokenizer()
    assert text.Tokenize(in_python)("a</s>")["input_ids"].tolist() == [
        *(n + 3 for n in b"a</s>"),
        1,
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_masks_equal_those_of_transformers_with_marks_and_without(name):
    template = TEMPLATES[name]
    marked, bare = (text.TokenizeChat(tokenizer_with(t)) for t in (template, unmarked(template)))
    for row in CHATS:
        expected = by_transformers(template, row)
        assert plain(marked(row)) == expected
        if name == "closed by an eos" and row["messages"][-1]["role"] == "assistant":
            expected["labels"][-2:] = expected["input_ids"][-2:]  # The model may stop only there.
        assert plain(bare(row)) == expected


def trained_text(tokenizer, result):
    runs = np.split(result["labels"], np.flatnonzero(np.diff(result["labels"] == -100)) + 1)
    return [tokenizer.decode(run) for run in runs if run[0] != -100]


@pytest.mark.parametrize("change", [str, unmarked])
def test_the_end_of_a_turn_is_trained_and_its_header_is_not_even_without_offsets(change):
    in_python = transformers.ByT5Tokenizer(bos_token="<s>", extra_ids=0)
    in_python.add_tokens(SPECIAL[2:], special_tokens=True)
    for tokenizer in (tokenizer_with(), in_python):
        tokenizer.chat_template = change(MARKED + PROMPT)
        tokenizer("a", truncation=True, max_length=5)
        result = text.TokenizeChat(tokenizer)(WITH_TOOLS)
        assert trained_text(tokenizer, result) == [json.dumps(CALLS) + "<|call|>", "no<|end|>"]
        assert "Looks outside" in tokenizer.decode(result["input_ids"])


def test_the_tokenizer_of_torchtitan():
    tokenize = text.TokenizeChat(TitanLike(unmarked(MARKED + PROMPT)))
    assert plain(tokenize(CHATS[1]["messages"])) == by_transformers(MARKED, CHATS[1])


def test_conversations_from_a_table(tmp_path):
    rows = [CHATS[1] | {"tools": None}, WITH_TOOLS | {"tools": json.dumps(TOOLS)}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "chats.parquet")
    tokenize = text.TokenizeChat(tokenizer_with(unmarked(MARKED + PROMPT)))
    found = read(Dataset.from_parquet(tmp_path / "chats.parquet").map(tokenize), 0)
    assert plain(found) == [by_transformers(MARKED, row) for row in (CHATS[1], WITH_TOOLS)]


def loop(body, after=PROMPT):
    return "{% for m in messages %}<|start|>{{ m.role }}{{ '\n' }}" + body + "{% endfor %}" + after


@pytest.mark.parametrize(
    "template",
    [
        loop(
            "{% if loop.last and m.role == 'assistant' %}<think>{% endif %}{{ m.content }}<|end|>"
        ),
        loop(
            "{{ m.content }}{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>' }}"
        ),
        loop("{{ messages[0].content if loop.revindex < 3 }}{{ m.content }}<|end|>"),
        loop("{{ m.content }}<|end|>", "<|start|>assistant{{ '\n' }}"),
        loop("{{ m.content }}<|end|>", PROMPT.replace("{% endif", "<think>{% endif")),
    ],
    ids=["reasoning", "end token", "system prompt", "always a header", "another header"],
)
def test_a_template_that_rewrites_turns_is_an_error_that_is_never_skipped(template):
    rows = Dataset.from_source(CHATS[1:2]).map(text.TokenizeChat(tokenizer_with(template)))
    with pytest.raises(ElementError, match=r"cannot tell .* in message 2.*\{% generation %\}"):
        read(rows.ignore_errors(), 0)


def test_conversations_and_tokenizers_that_cannot_be_trained_on():
    tokenize = text.TokenizeChat(tokenizer_with(loop("{{ m.content }}<|end|>")))
    for row, kind, message in [
        (WITH_TOOLS, ElementError, "leaves out the call of the tool 'weather'"),
        (
            [*chat("user", "the weather?")["messages"], *WITH_TOOLS["messages"][1:]],
            ElementError,
            "leaves out the call",
        ),
        (chat("human", "a", "gpt", "b"), ElementError, r"nothing to train on.*\['human', 'gpt'\]"),
        ({"messages": [{"from": "human", "value": "a"}]}, ElementTypeError, "list of one or more"),
        ({"messages": []}, ElementTypeError, "list of one or more"),
        ({"messages": None}, ElementError, "is null"),
        ({"text": "a"}, ElementError, "field="),
    ]:
        with pytest.raises(kind, match=message):
            tokenize(row)
    with pytest.raises(ValueError, match="no chat template"):
        text.TokenizeChat(tokenizer_with())
    with pytest.raises(TypeError, match="can hold a chat template"):
        text.TokenizeChat(small_bpe())


def tiny_llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=320, num_hidden_layers=1, **sizes, **options)
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def total_loss(model, batches, shift=False):
    """The sum over all tokens that are predicted, and their number."""
    total = count = 0
    for batch in Loader(batches, 0, output="torch"):
        labels = batch.pop("labels") if shift else batch["labels"][:, 1:]
        output, predicted = model(**batch, use_cache=False), int((labels != -100).sum())
        loss = torch.nn.functional.cross_entropy(output.logits.mT, labels) if shift else output.loss
        total, count = total + float(loss) * predicted, count + predicted
    return total, count


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("job", ["pretraining", "cut documents", "chat"])
def test_the_packed_loss_is_the_unpacked_one(job, shift, varlen):
    model = tiny_llama(initializer_range=0.5)  # So that the loss depends on what is attended to.
    tokenizer = tokenizer_with(unmarked(MARKED + PROMPT))
    if job == "chat":
        rows = list(map(text.TokenizeChat(tokenizer), CHATS))
    else:
        rows = list(map(text.Tokenize(tokenizer), sentences(12)))
    length, mode = {"chat": (300, "best_fit"), "pretraining": (64, "next_fit")}.get(
        job, (24, "concatenate")
    )
    packed = Dataset.from_source(rows).pack(length, mode=mode).batch(2)
    if job == "cut documents":
        ends, tokens = np.cumsum(list(map(text.token_count, rows))), [r["input_ids"] for r in rows]
        cuts = np.union1d(ends[:-1], np.arange(length, ends[-1], length))
        rows = [
            {"input_ids": each} for each in np.split(np.concatenate(tokens), cuts) if each[1:].size
        ]
    alone = [
        {key: np.int64(row.get(key, row["input_ids"]))[None] for key in ("input_ids", "labels")}
        for row in rows
    ]
    batches = packed.map(lambda batch: text.to_causal_lm(batch, shift=shift, varlen=varlen))
    expected = total_loss(model, Dataset.from_source(alone))
    assert total_loss(model, batches, shift) == pytest.approx(expected, rel=1e-5)


def test_varlen_gives_what_the_collator_of_transformers_does():
    rows = list(map(text.TokenizeChat(tokenizer_with(MARKED)), CHATS[:4]))
    expected = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    batches = Dataset.from_source(rows).pack(64).batch(8)
    (found,) = read(batches.map(lambda b: text.to_causal_lm(b, varlen=True)), 1, output="torch")
    assert list(found) == list(expected)
    assert list(map(type, found.values())) == list(map(type, expected.values()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def run_example(name, arguments, tmp_path, monkeypatch, capsys):
    """Returns its last line, after checking that it has learnt."""
    tiny_llama().save_pretrained(tmp_path / "model")
    tokenizer_with(unmarked(MARKED + PROMPT)).save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "model", *arguments, "--rate=0.02", "--workers=1"])
    example = runpy.run_path(str(ROOT / "examples" / name))
    assert len(inspect.getsourcelines(example["data"])[0]) <= 12
    example["main"]()
    output = capsys.readouterr().out
    losses = list(map(float, re.findall(r"loss (.*)", output)))
    assert losses[-1] < 0.7 * losses[0]
    return output.splitlines()[-1]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_example_of_pretraining_mixes_by_tokens(tmp_path, monkeypatch, capsys):
    for name, most in [("web", 4), ("code", 60)]:
        for shard in range(4):
            rows = [{"text": each} for each in sentences(100, most, shard)]
            write_lines(tmp_path / f"{name}{shard}.jsonl", rows)
    arguments = ["web*.jsonl", "code*.jsonl", "--length=64", "--steps=30"]
    last = run_example("pretrain.py", arguments, tmp_path, monkeypatch, capsys)
    assert list(map(float, last.split()[-2:])) == pytest.approx([0.8, 0.2], abs=0.02)


def test_the_example_of_chat_fine_tuning(tmp_path, monkeypatch, capsys):
    rows = [chat("user", each, "assistant", "the cat sat") for each in sentences(100, 8)]
    write_lines(tmp_path / "chats.jsonl", rows + CHATS)
    arguments = ["chats.jsonl", "--length=64", "--epochs=2"]
    assert run_example("finetune_chat.py", arguments, tmp_path, monkeypatch, capsys).startswith(
        "epoch 1"
    )
