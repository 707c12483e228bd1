"""Whole jobs, from files. Each peer is written the way its best user would write it."""

from benchmarks.jobs import shards, tables, tokens

JOBS = {job.name: job for module in (tokens, shards, tables) for job in module.JOBS}
