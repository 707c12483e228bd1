"""What a set of runs says about a pipeline, in figures and in plain words."""

from statistics import median
from typing import Any

from mploader.profiling.interval import Figures
from mploader.profiling.units import duration, percent, rate

CLOSE_TO_BEST = 0.9
CONSUMER_BOUND_WAIT = 0.1
_SLOW_WORKER = 1.4
_LEAST_SAMPLE = 8


def judge(runs: list[Figures], step_seconds: float, cores: float) -> Figures:
    best = max(runs, key=lambda run: run["elements_per_second"])
    close = [
        r for r in runs if r["elements_per_second"] >= CLOSE_TO_BEST * best["elements_per_second"]
    ]
    chosen = min(close, key=lambda run: run["worker_count"])
    # With more workers than cores, an op's time would include waiting for one.
    calm = min(runs, key=lambda run: (not run["worker_count"], run["worker_count"]))
    ops = _op_times(calm)
    number, top = max(enumerate(ops), key=lambda item: item[1]["seconds"])
    slow = _slow_workers([run for run in runs if not _crowded(run, cores)], number)
    bound, why = _bound(best, calm, runs, step_seconds, cores)
    lines = [
        f"Worker {each['index']} is slow: {top['name']} takes {duration(each['seconds_per_element'])} an "
        f"element there, and {duration(each['others_seconds_per_element'])} in the others."
        for each in slow
    ]
    lines.append(why)
    lines.append(
        f"The {'slowest op' if bound in ('consumer', 'coordinator') else 'bottleneck'} is {top['name']}: "
        f"{duration(top['seconds_per_element'])} an element, {percent(top['share'])} of the ops' time."
    )
    if bound == "waiting" and not best["remote"]["bytes"]:
        lines.append(
            "If its function is thread-safe, pass threads=64 to its map, so that the waits overlap."
        )
    count, most = chosen["worker_count"], max(run["worker_count"] for run in runs)
    verdict = f"close to the best of {rate(best['elements_per_second'])}."
    if chosen is best:
        still_rising = count == most and bound == "waiting"
        verdict = "the best seen. More may be faster still." if still_rising else "the best seen."
    speed = f"{rate(chosen['elements_per_second'])} elements a second"
    lines.append(f"Use {count} worker{'' if count == 1 else 's'}: {speed}, {verdict}")
    return {
        "bottleneck": top["name"],
        "bound_by": bound,
        "recommended_workers": count,
        "slow_workers": slow,
        "verdict": lines,
        "ops": ops,
        "step_seconds": best["step_seconds"],
    }


def _crowded(run: Figures, cores: float) -> bool:
    """Whether workers had to queue for cores, which makes any of them look slow."""
    used = _cores_used(run) + run["coordinator_cpu_fraction"]
    return bool(run["worker_count"] > cores and used > 0.6 * cores)


def _op_times(run: Figures) -> list[Figures]:
    total = sum(op["seconds"] for op in run["ops"]) or 1.0
    return [
        op
        | {
            "share": op["seconds"] / total,
            "seconds_per_element": op["seconds"] / max(1, op["elements_in"], op["elements_out"]),
        }
        for op in run["ops"]
    ]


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
    best: Figures, calm: Figures, runs: list[Figures], step_seconds: float, cores: float
) -> tuple[str, str]:
    waiting = best["consumer"]["wait_fraction"]
    if step_seconds and waiting < CONSUMER_BOUND_WAIT:
        return "consumer", (
            f"Bound by the consumer: a step takes {duration(best['step_seconds'])}, and it waits for "
            f"data only {percent(waiting)} of the time."
        )
    pooled = max(runs, key=lambda run: (bool(run["workers"]), run["elements_per_second"]))
    busy = [worker["busy_fraction"] for worker in pooled["workers"]]
    crowding = max(0.5, _cores_used(pooled) * 0.7)
    if busy and max(busy) < 0.8 and pooled["coordinator_cpu_fraction"] > crowding:
        return "coordinator", (
            "Bound by the coordinator: the process that iterates uses "
            f"{percent(pooled['coordinator_cpu_fraction'])} of a core, while workers idle. "
            "Batch earlier, or return arrays instead of objects."
        )
    advice = ""
    if any(worker["held_back_fraction"] > 0.25 for worker in pooled["workers"]):
        advice = " The memory budget holds workers back; raise `memory`."
    elif len(busy) > 1 and max(busy) > 0.8 and median(sorted(busy)[:-1]) < 0.4:
        advice = " One worker does most of the work; move it out of the generator, scan or inner dataset."
    working = sum(worker["busy_fraction"] for worker in calm["workers"])
    computing = _cores_used(calm) if calm["workers"] else calm["coordinator_cpu_fraction"]
    on_cpu = min(1.0, computing / max(working or calm["consumer"]["wait_fraction"], 1e-9))
    if on_cpu > 0.5 or _cores_used(calm) > 0.8 * cores:
        used = min(cores, _cores_used(pooled) + pooled["coordinator_cpu_fraction"])
        return "cpu", f"Bound by CPU: the best run uses {used:.1f} of {cores:g} cores.{advice}"
    if _crowded(pooled, cores):
        advice += f" With {pooled['worker_count']} workers, the cores are nearly full too."
    return "waiting", (
        f"Bound by waiting, as for a disk or the network: the work is on a CPU only {percent(on_cpu)} "
        f"of its time.{advice}"
    )


def _cores_used(run: Figures) -> Any:
    return sum(worker["cpu_fraction"] for worker in run["workers"])
