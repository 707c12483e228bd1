"""scikit-learn's handwritten digits as a pipeline, and the options that both examples take.

The data is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
import os
import pickle
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from mploader import Dataset

_digits = load_digits()
IMAGES, LABELS = (_digits.data / 16).astype(np.float32), _digits.target
TRAIN, TEST = slice(0, 1500), slice(1500, None)


def add_noise(image, label, rng):
    return image + rng.normal(0, 0.1, image.shape).astype(np.float32), label


def batches():
    rows = Dataset.from_tensor_slices((IMAGES[TRAIN], LABELS[TRAIN]))
    return rows.shuffle().random_map(add_noise).batch(50)


def options():
    parser = argparse.ArgumentParser(description="Kill it at any time; it goes on when run again.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pickle"))
    return parser.parse_args()


def save(path, state):
    """Leaves either the old checkpoint or the new one, whenever the process is killed."""
    path.with_suffix(".new").write_bytes(pickle.dumps(state))
    os.replace(path.with_suffix(".new"), path)


def load(path):
    return pickle.loads(path.read_bytes()) if path.exists() else None
