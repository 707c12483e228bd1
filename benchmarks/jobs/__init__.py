"""Whole jobs, from files. Each peer is written the way its best user would write it."""

from benchmarks.jobs import shards, tokens

JOBS = {job.name: job for module in (tokens, shards) for job in module.JOBS}
