"""Trains a small network in PyTorch. A run that is killed and resumed ends with the same weights."""

import hashlib

import digits
import torch

from mploader import Loader

options = digits.options()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with Loader(digits.batches(), options.workers, output="torch") as loader:
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for name, state in (digits.load(options.checkpoint) or {}).items():
        parts[name].load_state_dict(state)
    for epoch in range(loader.epoch, options.epochs):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            digits.save(
                options.checkpoint, {name: part.state_dict() for name, part in parts.items()}
            )
            print(f"epoch {epoch}, loss {loss.item():.3f}", flush=True)

guesses = model(torch.from_numpy(digits.IMAGES[digits.TEST])).argmax(dim=1).numpy()
weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
print(f"accuracy {(guesses == digits.LABELS[digits.TEST]).mean():.3f}")
print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")
