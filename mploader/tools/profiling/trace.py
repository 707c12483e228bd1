"""A profile's timelines in the Trace Event format, which Perfetto opens."""

from mploader.tools.profiling.interval import Figures


def trace(runs: list[Figures]) -> Figures:
    """Each run is a process, with a track for the consumer and one for each worker."""
    events: list[Figures] = []
    origin = runs[0]["began"]
    for pid, run in enumerate(runs, 1):
        events.append(_name("process_name", f"workers={run['worker_count']}", pid=pid))
        tracks = {0: "consumer"} | {w["index"] + 1: f"worker {w['index']}" for w in run["workers"]}
        for track, name in tracks.items():
            events.append(_name("thread_name", name, pid=pid, tid=pid * 10_000 + track))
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


def _name(what: str, name: str, **ids: int) -> Figures:
    return {"ph": "M", "name": what, **ids, "args": {"name": name}}
