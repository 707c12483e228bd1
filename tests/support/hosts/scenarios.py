"""What is done to the hosts, and what must hold afterwards."""

import itertools
import json
import time
from collections import Counter

import corpus
from cluster import Job, expect, say

from mploader import Loader

OUTAGE_SECONDS, PARTITION_SECONDS, SHORT_TIMEOUT_SECONDS = 20, 8, 15


def _unbroken(cluster, endless, count=None):
    """The global order, from one process that reads the files on its own disk."""
    with Loader(corpus.batches(cluster.files, cluster.files, endless), workers=0) as loader:
        return [corpus.summaries(batch) for batch in itertools.islice(loader, count)]


def _spliced(*jobs):
    """The steps that the model has learnt from: a resume takes back those after its checkpoint."""
    steps = []
    for job in jobs:
        start = (own := job.steps())[0][0]["position"]
        kept = [step for step in steps if step[0]["position"] < start]
        expect(sum(map(len, kept)) == start, f"nothing led up to a resume at batch {start}")
        expect(kept or not steps, "the job began again, and did not resume")
        steps = kept + own
    return [[note["records"] for note in step if note["records"]] for step in steps]


def _check_order(steps, batches):
    """After a resume on another number of ranks, the batches of a step may be rotated among them."""
    position = 0
    for step in steps:
        expected = batches[position : position + len(step)]
        wrong = {*itertools.chain(*step)} ^ {*itertools.chain(*expected)}
        text = f"batch {position} differs from the unbroken run's, in {sorted(wrong)[:4]}"
        expect(sorted(step) == sorted(expected), text)
        position += len(step)
    say(f"{position} batches are those of the unbroken run, in its order")


def _check_records(cluster, records, once):
    got, plain = Counter(records), Counter(map(corpus.summary, corpus.read_plainly(cluster.files)))
    expect(got.keys() <= plain.keys(), f"no file has {sorted(got.keys() - plain.keys())[:4]}")
    if once:
        text = f"{(plain - got).total()} records were lost, and {(got - plain).total()} repeated"
        expect(got == plain, text)
    say(f"{got.total()} records are as the files have them{', each once' * once}")


def _check_endless(cluster, *jobs):
    steps = _spliced(*jobs)
    _check_order(steps, _unbroken(cluster, True, sum(map(len, steps))))
    _check_records(cluster, itertools.chain(*itertools.chain(*steps)), once=False)


def _partition(cluster, node, others):
    say(f"{node.name} is cut off from {', '.join(others)} for {PARTITION_SECONDS} s")
    cluster.switch.cut(node.name, others)
    time.sleep(PARTITION_SECONDS)
    cluster.switch.heal()


def endless(cluster):
    """Endless lanes on 2 hosts outlast a partition and an outage, lose a host, and resume on 3."""
    options = ["--endless", f"--checkpoints={cluster.new_folder('endless')}"]
    first = cluster.torchrun("endless-on-2", cluster.nodes[:2], *options)
    first.advance(10)
    _partition(cluster, cluster.nodes[1], ["s3", "web"])
    first.advance(40)
    say(f"both servers lose power, and refuse connections for {OUTAGE_SECONDS} s")
    for host in (cluster.s3, cluster.web):
        host.kill()
        host.boot()
    time.sleep(OUTAGE_SECONDS)
    cluster.start_servers()
    first.advance(100)
    retries = [note["retries"] for note in first.steps()[-1]]
    expect(all(retries), f"the faults met no request of some rank: the retries are {retries}")
    say(f"after {sum(retries)} retries, node1 loses power")
    cluster.nodes[1].kill()
    cluster.reboot_nodes()
    second = cluster.torchrun("endless-on-3", cluster.nodes, *options)
    second.advance(100)
    cluster.reboot_nodes()
    _check_endless(cluster, first, second)


def finite(cluster):
    """Finite lanes on 3 hosts outlast a partition, lose rank 0's host, and finish on the other 2."""
    options = [f"--checkpoints={cluster.new_folder('finite')}"]
    first = cluster.torchrun("finite-on-3", cluster.nodes, *options)
    first.advance(10)
    _partition(cluster, cluster.nodes[2], ["s3", "web", "node0", "node1"])
    first.advance(70)
    say("node0 loses power")
    cluster.nodes[0].kill()
    cluster.reboot_nodes()
    second = cluster.torchrun("finite-on-2", cluster.nodes[1:], *options)
    second.finish()
    steps, batches = _spliced(first, second), _unbroken(cluster, False)
    # Once a lane has ended, the ranks' steps no longer line up with the global order.
    _check_order(steps[: len(steps) * 3 // 4], batches)
    expect(sorted(itertools.chain(*steps)) == sorted(batches), "the last batches differ")
    _check_records(cluster, itertools.chain(*itertools.chain(*steps)), once=True)


def lasting_partition(cluster):
    """Ranks that wait for each other only in the loader raise an error, and do not hang."""
    job = cluster.torchrun("partition", cluster.nodes[:2], f"--timeout={SHORT_TIMEOUT_SECONDS}")
    job.advance(10)
    say("node0, which holds the job's store, is cut off from node1 for good")
    cluster.switch.cut("node0", ["node1"])
    for process in job.processes:
        rank = Job([process])
        rank.wait("the rank had ended", rank.has_ended, 180)
        log = process.log.read_text()
        expect("the ranks cannot agree on their last step" in log, f"it ended otherwise:\n{log}")
    say("both ranks have raised an error, and ended")


def objects(cluster):
    """Long listings, uploads in parts, replaced files, a wrong key and an unknown authority."""
    node = cluster.nodes[0]
    without_trust = ["env", "-u", "SSL_CERT_FILE", "-u", "AWS_CA_BUNDLE"]
    cluster.run(node, "untrusting", prefix=without_trust).finish()
    cluster.run(node, "objects", cluster.served).finish()


def store(cluster):
    """`save` to S3 outlasts a partition, loses its host, and is finished on another."""
    first = cluster.run(cluster.nodes[0], "save")

    def wait_for(rows):
        log = first.processes[0].log
        first.wait(f"row {rows}", lambda: log.read_text().count("\n") >= rows)

    wait_for(500)
    _partition(cluster, cluster.nodes[0], ["s3"])
    wait_for(3000)
    say("node0 loses power")
    cluster.nodes[0].kill()
    second = cluster.run(cluster.nodes[1], "save")
    second.finish()
    cluster.run(cluster.nodes[2], "load", notes := cluster.folder / "stored.json").finish()
    stored = json.loads(notes.read_text())
    expect(second.processes[0].log.read_text().count("\n") < len(stored), "save began again")
    unbroken = list(map(corpus.summary, corpus.rows(cluster.files, cluster.files)))
    expect(stored == unbroken, "the store differs from the unbroken run")
    _check_records(cluster, stored, once=True)


def ray(cluster):
    """Ray workers on a second host outlast a partition, and are replaced when it loses power."""
    head, second, third = cluster.nodes
    cluster.start_ray(head, "--head", "--include-dashboard=false")
    cluster.start_ray(second, join := f"--address={head.address}:6379")
    notes = cluster.new_folder("ray")
    job = cluster.run(head, "on_ray", notes, head.address, notes=notes)

    def wait_for_work_of(node):
        since = len(job.steps())
        job.wait(
            f"{node.name} had made 50 batches",
            lambda: sum(step[0]["host"] == node.name for step in job.steps()[since:]) >= 50,
        )

    wait_for_work_of(second)
    _partition(cluster, second, ["s3", "web", head.name])
    wait_for_work_of(second)
    say("node1 loses power")
    second.kill()
    job.advance(100)
    say("the job has gone on without it, and node2 joins")
    cluster.start_ray(third, join)
    wait_for_work_of(third)
    cluster.reboot_nodes()
    _check_endless(cluster, job)


SCENARIOS = {
    each.__name__: each for each in (objects, store, endless, finite, lasting_partition, ray)
}
