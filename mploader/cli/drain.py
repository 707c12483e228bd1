"""Reading a loader to its end, for `run` and `demo`."""

import time
from contextlib import closing
from itertools import islice
from typing import Any

from mploader.cli.digest import Digest
from mploader.cli.progress import progress_bar
from mploader.runtime.session import Session
from mploader.tools.profiling.stats import take_stats


def drain(session: Session, epochs: int = 1, limit: int | None = None) -> dict[str, Any]:
    """The loader's statistics and its output's digest. `limit` applies to each epoch."""
    digest, count = Digest(), 0
    length = session.pipeline.root.cardinality
    known = [bound for bound in (length, limit) if bound is not None and bound >= 0]
    session.engine.last_epoch = session.epochs.next[0] + epochs - 1
    began = time.perf_counter()
    with closing(session), progress_bar(min(known) * epochs if known else None) as update:
        for _ in range(epochs):
            for element in islice(session, limit):
                digest.add(element)
                count += 1
                update(count)
        seconds = time.perf_counter() - began
        totals = {"seconds": seconds, "elements": count, "elements_per_second": count / seconds}
        session.engine.start_workers()
        return take_stats(session.engine).to_dict() | totals | {"digest": digest.hexdigest()}
