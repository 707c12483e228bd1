"""What a set of runs says about a pipeline, in figures and in plain words."""

from statistics import median
from typing import Any

from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node
from mploader.ops.filter import Filter
from mploader.ops.take_while import TakeWhile
from mploader.tools.profiling.advice import advice, is_dropin
from mploader.tools.profiling.stats import Figures
from mploader.tools.profiling.tables import duration, percent, rate
from mploader.tools.profiling.units import one, plural

CLOSE_TO_BEST = 0.9
CONSUMER_BOUND_WAIT = 0.1
_SLOW_WORKER = 1.4
_LEAST_SAMPLE = 8
_MUCH_QUEUING = 0.25


def judge(
    runs: list[Figures], nodes: list[Node], repeated: list[str], step_seconds: float, cores: float
) -> Figures:
    """`nodes` are in the order of `Stats.ops`. `repeated` has the sentences on work that ranks repeat."""
    best = max(runs, key=lambda run: run["elements_per_second"])
    close = [
        r for r in runs if r["elements_per_second"] >= CLOSE_TO_BEST * best["elements_per_second"]
    ]
    chosen = min(close, key=lambda run: run["worker_count"])
    # With more workers than cores, an op's time would include waiting for one.
    calm = min(runs, key=lambda run: (not run["worker_count"], run["worker_count"]))
    ops, sending = _op_times(calm, nodes), _sending(calm)
    number, top = max(enumerate(ops), key=lambda item: item[1]["seconds"])
    undisturbed = [] if _held_by_others(runs, cores) else runs
    slow = _slow_workers([run for run in undisturbed if not _crowded(run, cores)], number)
    bound, why = _bound(best, calm, runs, step_seconds, cores, is_dropin(nodes))
    lines = [
        f"Worker {each['index']} is slow: {top['name']} takes {duration(each['seconds_per_element'])} "
        f"{one(top['unit_out'])} that it gives there, and "
        f"{duration(each['others_seconds_per_element'])} in the others."
        for each in slow
    ]
    lines.append(why)
    is_bottleneck = bound not in ("consumer", "coordinator") and sending["seconds"] < top["seconds"]
    lines.append(
        f"The {'bottleneck' if is_bottleneck else 'slowest op'} is {top['name']}: "
        f"{duration(top['seconds_per_element'])} {_for_each(top, nodes[number])}, "
        f"{percent(top['share'])} of the work."
    )
    if sending["seconds"] >= top["seconds"]:
        lines.append(
            f"Sending results takes {percent(sending['share'])} of the work. Send less, such as uint8 "
            "in place of float32, and arrays in place of objects."
        )
    lines += [*advice(calm, ops, nodes, bound), *repeated]
    count, most = chosen["worker_count"], max(run["worker_count"] for run in runs)
    verdict = f"close to the best of {rate(best['elements_per_second'])}."
    if chosen is best:
        still_rising = count == most and bound == "waiting"
        verdict = "the best seen. More may be faster still." if still_rising else "the best seen."
    speed = f"{rate(chosen['elements_per_second'])} {plural(chosen['unit'])} a second"
    lines.append(f"Use {count} worker{'' if count == 1 else 's'}: {speed}, {verdict}")
    return {
        "bottleneck": top["name"],
        "bound_by": bound,
        "recommended_workers": count,
        "slow_workers": slow,
        "verdict": lines,
        "ops": ops,
        "sending": sending,
        "unit": chosen["unit"],
        "step_seconds": best["step_seconds"],
    }


def _crowded(run: Figures, cores: float) -> bool:
    """Whether workers had to queue for cores, which makes any of them look slow."""
    used = _cores_used(run) + run["coordinator_cpu_fraction"]
    return bool(run["worker_count"] > cores and used > 0.6 * cores)


def _work_seconds(run: Figures) -> float:
    return sum(op["seconds"] for op in run["ops"]) + run["transport_seconds"] or 1.0


def _op_times(run: Figures, nodes: list[Node]) -> list[Figures]:
    """An op's time is for each element that it gives, or that it tests if it is a filter.

    Only the op's own counts will do. The op before it may have run far ahead, in another process.
    """
    sides = ["in" if isinstance(node, (Filter, TakeWhile)) else "out" for node in nodes]
    return [
        op
        | {
            "share": op["seconds"] / _work_seconds(run),
            "seconds_per_element": op["seconds"] / max(1, op[f"elements_{side}"]),
            "unit": op[f"unit_{side}"],
            "side": side,
        }
        for op, side in zip(run["ops"], sides, strict=True)
    ]


def _for_each(op: Figures, node: Node) -> str:
    if op["side"] == "in":
        return f"{one(op['unit'])} that it tests"
    is_plain = isinstance(node, Elementwise) or not op["elements_in"]
    return one(op["unit"]) + " that it gives" * (not is_plain)


def _sending(run: Figures) -> Figures:
    seconds = run["transport_seconds"]
    return {
        "seconds": seconds,
        "share": seconds / _work_seconds(run),
        "seconds_per_element": seconds / max(1, run["elements"]),
    }


def _slow_workers(runs: list[Figures], op: int) -> list[Figures]:
    """Those that take much longer than the others over the same op, in every run that can tell."""
    findings: dict[int, list[Figures | None]] = {}
    for run in runs:
        costs = {
            worker["index"]: worker["op_seconds"][op] / worker["op_elements"][op]
            for worker in run["workers"]
            if worker["op_elements"][op] >= _LEAST_SAMPLE
        }
        for index, cost in costs.items() if len(costs) > 1 else ():
            others = median(value for key, value in costs.items() if key != index)
            finding = {
                "index": index,
                "seconds_per_element": cost,
                "others_seconds_per_element": others,
            }
            findings.setdefault(index, []).append(finding if cost > _SLOW_WORKER * others else None)
    return [found[0] for found in findings.values() if all(found) and found[0]]


def _bound(
    best: Figures,
    calm: Figures,
    runs: list[Figures],
    step_seconds: float,
    cores: float,
    is_dropin: bool,
) -> tuple[str, str]:
    waiting = best["consumer"]["wait_fraction"]
    if step_seconds and waiting < CONSUMER_BOUND_WAIT:
        share = "under 1%" if waiting < 0.01 else f"only {percent(waiting)}"
        return "consumer", (
            f"Bound by the consumer: a step takes {duration(best['step_seconds'])}, and it waits for "
            f"data {share} of the time."
        )
    pooled = max(runs, key=lambda run: (bool(run["workers"]), run["elements_per_second"]))
    busy = [worker["busy_fraction"] for worker in pooled["workers"]]
    crowding = max(0.5, _cores_used(pooled) * 0.7)
    if busy and max(busy) < 0.8 and pooled["coordinator_cpu_fraction"] > crowding:
        return "coordinator", (
            "Bound by the coordinator: the process that iterates uses "
            f"{percent(pooled['coordinator_cpu_fraction'])} of a core, while workers idle. "
            f"{'Use larger batches' if is_dropin else 'Batch earlier'}, or return arrays instead of objects."
        )
    remark = ""
    if any(worker["held_back_fraction"] > 0.25 for worker in pooled["workers"]):
        cure = "return smaller batches" if is_dropin else "raise Loader(memory=...)"
        remark = f" The memory budget holds workers back; {cure}."
    elif len(busy) > 1 and max(busy) > 0.8 and median(sorted(busy)[:-1]) < 0.4:
        remark = " One worker does most of the work; move it out of the generator, scan or inner dataset."
    on_cpu, queued = _on_cpu_and_queued(calm)
    if held := _held_by_others(runs, cores):
        return "cpu", (
            f"Bound by CPU, and other processes hold the cores: the work waits for a core "
            f"{percent(held)} of its time. Profile on an idle machine, or give the job more cores."
        )
    if on_cpu + queued > 0.5 or _cores_used(calm) > 0.8 * cores:
        used = min(cores, _cores_used(pooled) + pooled["coordinator_cpu_fraction"])
        return "cpu", f"Bound by CPU: the best run uses {used:.1f} of {cores:g} cores.{remark}"
    if _crowded(pooled, cores):
        remark += f" With {pooled['worker_count']} workers, the cores are nearly full too."
    return "waiting", (
        f"Bound by waiting, as for a disk or the network: the work is on a CPU only {percent(on_cpu)} "
        f"of its time.{remark}"
    )


def _on_cpu_and_queued(run: Figures) -> tuple[float, float]:
    """The fractions of its working time that a run had a core, and waited for one."""
    working = sum(worker["busy_fraction"] for worker in run["workers"])
    computing = _cores_used(run) if run["workers"] else run["coordinator_cpu_fraction"]
    working = max(working or run["consumer"]["wait_fraction"], 1e-9)
    return min(1.0, computing / working), min(1.0, run["queued_fraction"] / working)


def _held_by_others(runs: list[Figures], cores: float) -> float:
    """The fraction of its time that the work waits for others' cores, or 0 if that is little."""
    # Our own processes queue behind one another only if there are more of them than cores.
    roomy = [run for run in runs if run["worker_count"] < cores]
    if not roomy:
        return 0.0
    on_cpu, queued = _on_cpu_and_queued(min(roomy, key=lambda run: run["worker_count"]))
    return queued if queued > _MUCH_QUEUING and on_cpu + queued > 0.5 else 0.0


def _cores_used(run: Figures) -> Any:
    return sum(worker["cpu_fraction"] for worker in run["workers"])
