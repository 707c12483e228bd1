"""A profile's timelines in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

from mploader.profiling.interval import Figures


def trace(runs: list[Figures]) -> Figures:
    """Each run is a process, with a track for the consumer and one for each worker."""
    events: list[Figures] = []
    origin = runs[0]["began"]
    for pid, run in enumerate(runs, 1):
        names = {0: "consumer"} | {w["index"] + 1: f"worker {w['index']}" for w in run["workers"]}
        events.append(
            {
                "ph": "M",
                "name": "process_name",
                "pid": pid,
                "args": {"name": f"workers={run['worker_count']}"},
            }
        )
        for track, name in names.items():
            events.append(
                {
                    "ph": "M",
                    "name": "thread_name",
                    "pid": pid,
                    "tid": pid * 10_000 + track,
                    "args": {"name": name},
                }
            )
        for span in run["timeline"]:
            events.append(
                {
                    "ph": "X",
                    "name": span.label,
                    "pid": pid,
                    "tid": pid * 10_000 + span.worker + 1,
                    "ts": round((span.began - origin) * 1e6, 1),
                    "dur": round(span.seconds * 1e6, 1),
                    "args": {"elements": span.elements},
                }
            )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
