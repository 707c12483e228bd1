"""Trains a small network in JAX. A run that is killed and resumed ends with the same weights."""

import hashlib

import digits
import jax
import numpy as np

from mploader import Loader


def predict(weights, images):
    return jax.nn.relu(images @ weights[0]) @ weights[1]


def loss_of(weights, images, labels):
    scores = jax.nn.log_softmax(predict(weights, images))
    return -(scores * jax.nn.one_hot(labels, 10)).sum(axis=1).mean()


@jax.jit
def step(weights, images, labels):
    loss, gradients = jax.value_and_grad(loss_of)(weights, images, labels)
    return [w - 0.3 * g for w, g in zip(weights, gradients, strict=True)], loss


options = digits.options()
rng = np.random.default_rng(0)
weights = [rng.normal(0, 0.15, shape).astype(np.float32) for shape in [(64, 64), (64, 10)]]

with Loader(digits.batches(), options.workers, output="jax") as loader:
    if saved := digits.load(options.checkpoint):
        weights = saved["weights"]
        loader.load_state_dict(saved["loader"])
    for epoch in range(loader.epoch, options.epochs):
        for images, labels in loader:
            weights, loss = step(weights, images, labels)
            state = {"weights": jax.device_get(weights), "loader": loader.state_dict()}
            digits.save(options.checkpoint, state)
            print(f"epoch {epoch}, loss {loss:.3f}", flush=True)

guesses = predict(weights, digits.IMAGES[digits.TEST]).argmax(axis=1)
data = b"".join(np.asarray(layer).tobytes() for layer in weights)
print(f"accuracy {(guesses == digits.LABELS[digits.TEST]).mean():.3f}")
print(f"weights {hashlib.sha256(data).hexdigest()[:16]}")
