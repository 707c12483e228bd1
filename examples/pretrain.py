"""Pretrains a causal model from scratch on two corpora, four fifths of its tokens from the first.

    python examples/pretrain.py HuggingFaceTB/SmolLM2-135M "web/*.jsonl" "code/*.jsonl"

Each line of a corpus has a "text". Needs torch and transformers.
"""

import argparse
from itertools import islice

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mploader import Dataset, Loader, text


def data(options):
    tokenize = text.Tokenize(options.model)
    corpora = [
        Dataset.from_jsonl(files).shuffle_blocks().repeat().map(tokenize)
        for files in (options.web, options.code)
    ]
    mixed = Dataset.sample_from_datasets(corpora, [0.8, 0.2], size_func=text.token_count)
    batches = mixed.pack(options.length, mode="concatenate").batch(8).map(text.to_causal_lm)
    return Loader(batches.lanes(4), options.workers, output="torch")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the name or folder of its configuration and tokenizer")
    parser.add_argument("web")
    parser.add_argument("code")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    optimizer = torch.optim.AdamW(model.parameters(), options.rate)
    with data(options) as loader:
        for step, batch in enumerate(islice(loader, options.steps), 1):
            # With a cache, transformers would let the documents of a row attend to one another.
            loss = model(**batch, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
        print(
            "shares of the tokens:", *(f"{each['share']:.2f}" for each in loader.stats().mixtures)
        )


if __name__ == "__main__":
    main()
