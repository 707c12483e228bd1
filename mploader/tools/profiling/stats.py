"""`Loader.stats()`: the counters' totals as rates and fractions, also over a stretch of time."""

import dataclasses
import heapq
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from mploader.graph.kernel import Elementwise
from mploader.graph.lineage import name_in_source
from mploader.io.remote.access import Traffic
from mploader.runtime.counters import Totals, WorkerCounters
from mploader.runtime.delivery.iterator import ConsumerCounters
from mploader.runtime.engine import Engine
from mploader.tools.profiling.units import Flow, common

Figures = dict[str, Any]
"""As `Stats.to_dict` gives them."""

_SLOWEST_SHOWN = 5
_FRACTIONS = ("busy_fraction", "idle_fraction", "held_back_fraction", "cpu_fraction")


@dataclass(frozen=True)
class WorkerStats:
    """Rates and fractions are of the time that the worker has been running."""

    index: int
    pid: int
    running: bool
    seconds: float
    elements: int
    """Those of the last op that workers run. What they send of earlier ops is in `bytes` alone."""
    unit: str
    bytes: int
    elements_per_second: float
    bytes_per_second: float
    busy_fraction: float
    idle_fraction: float
    held_back_fraction: float
    cpu_fraction: float
    pss_bytes: int | None
    restarts: int
    op_seconds: list[float]
    op_elements: list[float]
    """Its part of each op's time and output, in the order of `Stats.ops`."""


@dataclass(frozen=True)
class OpStats:
    """`seconds` is the op's own time, without that of its inputs, over all processes."""

    name: str
    seconds: float
    elements_in: int
    elements_out: int
    unit_in: str
    unit_out: str
    """What those elements are, such as "sample" or "batch"; "element" if no op shows which."""
    tokens: int
    padding: int
    """For an op that packs or pads: the values that are data, and those that are not."""


@dataclass(frozen=True)
class ConsumerStats:
    """Waits are times spent in `next()`. The first, for the workers to start, is kept apart."""

    elements: int
    bytes: int
    first_wait_seconds: float
    wait_seconds: float
    wait_fraction: float
    wait_p50_seconds: float
    wait_p90_seconds: float
    wait_p99_seconds: float
    wait_max_seconds: float


@dataclass(frozen=True)
class SlowElement:
    op: str
    element: int
    seconds: float
    source: str
    """`element` in words: its index, or its file and record."""


@dataclass(frozen=True)
class Stats:
    name: str | None
    seconds: float
    elements: int
    unit: str
    """What the loader delivers, as in `OpStats`."""
    elements_per_second: float
    skipped: int
    restarts: int
    workers: list[WorkerStats]
    ops: list[OpStats]
    transport_seconds: float
    """Workers' time outside ops: mostly copying results into shared memory."""
    exchange_seconds: float
    """The coordinator's time in cutting splits and ordering their results."""
    consumer: ConsumerStats
    slowest: list[SlowElement]
    remote: Traffic
    tokens_per_second: float
    padding_fraction: float
    """Of all the ops that pack or pad, with what they have made ahead of the consumer."""
    mixtures: list[dict[str, Any]]
    """For each input of each `sample_from_datasets`: `name`, `elements`, `size`, `share` and `passes`."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        from mploader.tools.profiling.tables import as_text, stats_report

        return as_text(stats_report(self.to_dict()))

    __repr__ = __str__


def take_stats(engine: Engine) -> Stats:
    counters, consumer = engine.counters, engine.consumer
    current = counters.totals()
    totals = counters.frozen or current
    flow = Flow(engine.root)
    sent = flow.last_of({op for record in totals.workers.values() for op in record.op_seconds})
    units = {op: flow.gives[op] for op in sent or [len(flow.ops) - 1]}
    workers = [
        _worker(index, record, totals, units, counters.remote)
        for index, record in sorted(current.workers.items())
    ]
    seconds = consumer.latest - (consumer.began or 0.0)
    slow = [
        SlowElement(
            flow.ops[number].label, element, took, name_in_source(flow.ops[number], element)
        )
        for number, own in enumerate(totals.ops)
        for took, element in own.slowest
    ]
    ops = [_op(number, flow, totals) for number in range(len(flow.ops))]
    return Stats(
        name=engine.settings.name,
        seconds=seconds,
        elements=consumer.elements,
        unit=flow.gives[-1],
        elements_per_second=consumer.elements / seconds if seconds else 0.0,
        skipped=consumer.skipped,
        restarts=sum(worker.restarts for worker in workers),
        workers=workers,
        ops=ops,
        transport_seconds=totals.transport_seconds,
        exchange_seconds=totals.exchange_seconds,
        consumer=_consumer(consumer, seconds),
        slowest=heapq.nlargest(_SLOWEST_SHOWN, slow, key=lambda element: element.seconds),
        remote=dataclasses.replace(counters.access.traffic),
        mixtures=engine.mixtures(),
        **token_rates([dataclasses.asdict(op) for op in ops], seconds),
    )


def _worker(
    index: int, current: WorkerCounters, totals: Totals, units: dict[int, str], remote: bool
) -> WorkerStats:
    """`units` has the last ops that workers run, with what each gives."""
    record = totals.workers.get(index, WorkerCounters())
    elements = int(sum(record.op_elements.get(op, 0) for op in units))
    seconds = record.seconds(totals.taken_at)
    span = max(seconds, record.busy_seconds, 1e-9)
    busy = record.busy_seconds / span
    held_back = min(record.held_seconds / span, 1 - busy)
    running = current.started_at is not None
    return WorkerStats(
        index=index,
        pid=current.pid,
        running=running,
        seconds=seconds,
        elements=elements,
        unit=common(units.values()),
        bytes=record.nbytes,
        elements_per_second=elements / span,
        bytes_per_second=record.nbytes / span,
        busy_fraction=busy,
        idle_fraction=1 - busy - held_back,
        held_back_fraction=held_back,
        cpu_fraction=record.cpu_seconds / span,
        pss_bytes=_pss(current.pid) if running and not remote else None,
        restarts=current.restarts,
        op_seconds=[record.op_seconds.get(op, 0.0) for op in range(len(totals.ops))],
        op_elements=[record.op_elements.get(op, 0) for op in range(len(totals.ops))],
    )


def _pss(pid: int) -> int | None:
    try:
        memory = psutil.Process(pid).memory_full_info()
    except psutil.Error:
        return None
    return int(getattr(memory, "pss", memory.uss))


def _op(number: int, flow: Flow, totals: Totals) -> OpStats:
    node, own = flow.ops[number], totals.ops[number]
    if isinstance(node, Elementwise):
        taken = own.elements
    elif own.taken and len(node.inputs) <= 1:  # With more, it steps through one that only counts.
        taken = own.taken
    else:
        taken = sum(totals.ops[each].elements for each in flow.feeders[number])
    units = flow.takes[number], flow.gives[number]
    return OpStats(node.label, own.seconds, taken, own.elements, *units, own.tokens, own.padding)


def _consumer(record: ConsumerCounters, seconds: float) -> ConsumerStats:
    waits = np.array(list(record.waits)).reshape(-1, 2)
    # One wait brings several elements, and the rest of those were at hand at once.
    instant = int(waits[:, 1].sum()) - len(waits)
    ordered = np.sort(waits[:, 0])
    ranks = [int(part * (instant + len(waits) - 1)) - instant for part in (0.5, 0.9, 0.99, 1.0)]
    percentiles = [float(ordered[rank]) if rank >= 0 and len(waits) else 0.0 for rank in ranks]
    first = record.first_wait or 0.0
    fraction = record.wait_seconds / (seconds - first) if seconds > first else 0.0
    return ConsumerStats(
        record.elements, record.nbytes, first, record.wait_seconds, min(1.0, fraction), *percentiles
    )


def between(earlier: Figures, later: Figures, seconds: float) -> Figures:
    """Like `later`, but only for the workers that run now. Percentiles stay as they are."""
    before = {worker["index"]: worker for worker in earlier["workers"]}
    workers = [_since(before.get(w["index"]), w) for w in later["workers"] if w["running"]]
    counts = _minus(later, earlier, "elements", "transport_seconds", "exchange_seconds")
    consumer = _minus(later["consumer"], earlier["consumer"], "elements", "bytes", "wait_seconds")
    consumer["wait_fraction"] = min(1.0, consumer["wait_seconds"] / seconds)
    ops = [
        _minus(new, old, "seconds", "elements_in", "elements_out", "tokens", "padding")
        for new, old in zip(later["ops"], earlier["ops"], strict=True)
    ]
    return counts | {
        **token_rates(ops, seconds),
        "seconds": seconds,
        "elements_per_second": counts["elements"] / seconds,
        "workers": workers,
        "ops": ops,
        "consumer": consumer,
        "remote": _minus(later["remote"], earlier["remote"], *later["remote"]),
    }


def token_rates(ops: list[Figures], seconds: float) -> Figures:
    """An op that pads nothing after one that does would count the same tokens again."""
    counted = [op for op in ops if op["padding"]] or [op for op in ops if op["tokens"]][:1]
    tokens, padding = (sum(op[key] for op in counted) for key in ("tokens", "padding"))
    return {
        "tokens_per_second": tokens / seconds if seconds else 0.0,
        "padding_fraction": padding / max(1, tokens + padding),
    }


def _minus(new: Figures, old: Figures, *keys: str) -> Figures:
    return new | {key: max(0, new[key] - old[key]) for key in keys}


def _since(old: Figures | None, new: Figures) -> Figures:
    """A worker's figures between two of its totals."""
    if old is None:
        return new
    result = _minus(new, old, "seconds", "elements", "bytes")
    seconds = max(result["seconds"], 1e-9)
    for key in _FRACTIONS:
        spent = new[key] * new["seconds"] - old[key] * old["seconds"]
        result[key] = min(1.0, max(0.0, spent / seconds))
    for key in ("elements", "bytes"):
        result[f"{key}_per_second"] = result[key] / seconds
    for key in ("op_seconds", "op_elements"):
        result[key] = [a - b for a, b in zip(new[key], old[key], strict=True)]
    return result
