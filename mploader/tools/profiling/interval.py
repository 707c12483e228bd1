"""Statistics over a stretch of time, from the totals at its two ends."""

from typing import Any

Figures = dict[str, Any]

_FRACTIONS = ("busy_fraction", "idle_fraction", "held_back_fraction", "cpu_fraction")
_TRAFFIC = ("bytes", "requests", "retries", "cache_hits", "cache_bytes")


def between(earlier: Figures, later: Figures, seconds: float) -> Figures:
    """Like `later`, but only for the workers that run now. Percentiles stay as they are."""
    before = {worker["index"]: worker for worker in earlier["workers"]}
    workers = [_worker(before.get(w["index"]), w) for w in later["workers"] if w["running"]]
    counts = _minus(later, earlier, "elements", "transport_seconds", "exchange_seconds")
    consumer = _minus(later["consumer"], earlier["consumer"], "elements", "bytes", "wait_seconds")
    consumer["wait_fraction"] = min(1.0, consumer["wait_seconds"] / seconds)
    ops = [
        _minus(new, old, "seconds", "elements_in", "elements_out", "tokens", "padding")
        for new, old in zip(later["ops"], earlier["ops"], strict=True)
    ]
    return (
        counts
        | token_rates(ops, seconds)
        | {
            "seconds": seconds,
            "elements_per_second": counts["elements"] / seconds,
            "workers": workers,
            "ops": ops,
            "consumer": consumer,
            "remote": _minus(later.get("remote", {}), earlier.get("remote", {}), *_TRAFFIC),
        }
    )


def token_rates(ops: list[Figures], seconds: float) -> Figures:
    """An op that pads nothing after one that does would count the same tokens again."""
    counted = [op for op in ops if op["padding"]] or [op for op in ops if op["tokens"]][:1]
    tokens, padding = (sum(op[key] for op in counted) for key in ("tokens", "padding"))
    return {
        "tokens_per_second": tokens / seconds if seconds else 0.0,
        "padding_fraction": padding / max(1, tokens + padding),
    }


def _minus(new: Figures, old: Figures, *keys: str) -> Figures:
    # `top` may be shown a job of an earlier release, which lacks some.
    return new | {key: max(0, new.get(key, 0) - old.get(key, 0)) for key in keys}


def _worker(old: Figures | None, new: Figures) -> Figures:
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
