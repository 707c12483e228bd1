"""Fine-tunes a chat model on packed conversations, with a loss on the assistant's turns alone.

    python examples/finetune_chat.py HuggingFaceTB/SmolLM2-135M-Instruct "chats/*.jsonl"

Each line has "messages", and may have "tools". Needs torch and transformers.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from mploader import Dataset, Loader, text


def data(options):
    chats = Dataset.from_jsonl(options.chats).shuffle(10_000).map(text.TokenizeChat(options.model))
    rows = chats.pack(options.length, mode="best_fit", overflow="drop")
    return Loader(rows.batch(4).map(text.to_causal_lm), options.workers, output="torch")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="its name or folder")
    parser.add_argument("chats")
    parser.add_argument("--length", type=int, default=2048, help="longer chats are left out")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rate", type=float, default=2e-5)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), options.rate)
    with data(options) as loader:
        for epoch in range(options.epochs):
            for batch in loader:
                # With a cache, transformers would let the chats of a row attend to one another.
                loss = model(**batch, use_cache=False).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
