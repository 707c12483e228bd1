"""The built-in pipeline: the standard library's code and prose, as batches of tokens."""

import ast
import re
import sysconfig
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from mploader.dataset.dataset import Dataset

_VOCABULARY = 50_000
_MASK = 1
_WORD = re.compile(r"\w+|[^\w\s]")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def code_lines(path: str) -> list[str]:
    return Path(path).read_text(encoding="utf-8", errors="replace").splitlines()


def docstring_lines(path: str) -> list[str]:
    tree = ast.parse(Path(path).read_bytes())
    nodes = [node for node in ast.walk(tree) if isinstance(node, _DOCUMENTED)]
    return [line for node in nodes for line in (ast.get_docstring(node) or "").splitlines()]


def tokenize(line: str) -> Any:
    words = _WORD.findall(line)[:64]
    ids = [zlib.crc32(word.encode(errors="replace")) % _VOCABULARY + 2 for word in words]
    return np.array(ids, np.int32)


def mask(tokens: Any, rng: np.random.Generator) -> dict[str, Any]:
    return {"input": np.where(rng.random(len(tokens)) < 0.15, _MASK, tokens), "target": tokens}


def pipeline() -> Dataset:
    files = Dataset.list_files(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    sources = [
        files.shuffle().flat_map(read).filter(str.strip).map(tokenize).random_map(mask)
        for read in (code_lines, docstring_lines)
    ]
    return Dataset.sample_from_datasets(sources, weights=[0.8, 0.2]).padded_batch(256)
