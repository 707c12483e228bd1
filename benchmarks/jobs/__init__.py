"""Whole jobs, from files. Each peer is written the way its best user would write it."""

from benchmarks.jobs import arrow, images, remote, shards, speech, stored, tables, tokens, video

JOBS = {
    job.name: job
    for module in (images, video, speech, tokens, stored, arrow, shards, tables, remote)
    for job in module.JOBS
}
