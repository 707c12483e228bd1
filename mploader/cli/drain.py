"""Reading a loader to its end, for `run` and `demo`."""

import time
from itertools import islice
from typing import Any

from mploader.cli.digest import Digest
from mploader.cli.progress import progress_bar
from mploader.loader import Loader, session_of


def drain(loader: Loader, epochs: int = 1, limit: int | None = None) -> dict[str, Any]:
    """The loader's statistics and its output's digest. `limit` applies to each epoch."""
    digest, count = Digest(), 0
    session = session_of(loader)
    length = session.root.cardinality
    known = [bound for bound in (length, limit) if bound is not None and bound >= 0]
    session.stop_after(loader.epoch + epochs - 1)
    began = time.perf_counter()
    with loader, progress_bar(min(known) * epochs if known else None) as update:
        for _ in range(epochs):
            for element in islice(loader, limit):
                digest.add(element)
                count += 1
                update(count)
        seconds = time.perf_counter() - began
        totals = {"seconds": seconds, "elements": count, "elements_per_second": count / seconds}
        session.start_workers()
        return loader.stats().to_dict() | totals | {"digest": digest.hexdigest()}
