"""Telling which documents a packed stream holds: a mark takes the place of each one's first token."""

import zlib

from benchmarks.jobs.tokens import tokenize

LEAST = 1 << 30


def mark_of(row):
    """Equal documents share a mark, so marks are counted, and not just collected."""
    return LEAST | zlib.crc32(row["text"][:100].encode(), len(row["text"])) >> 2


def tokenize_and_mark(row):
    ids = tokenize(row)
    ids[0] = mark_of(row)
    return ids


def marks_in(ids):
    return ids[ids >= LEAST].tolist()
