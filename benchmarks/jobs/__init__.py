"""Whole jobs, from files. Each peer is written the way its best user would write it."""

from benchmarks.jobs import images, remote, shards, tables, tokens

JOBS = {job.name: job for module in (images, tokens, shards, tables, remote) for job in module.JOBS}
