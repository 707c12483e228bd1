"""One module per loader. Its `build(workload, variant)` returns a function that starts an epoch."""

from typing import NamedTuple


class Contender(NamedTuple):
    module: str
    skips: tuple[str, ...] = ()
    """The workloads that it cannot express, or that would only measure `sleep`."""

    def variants(self, workload):
        return [] if workload in self.skips else ["default"]


LOADERS = {
    "mploader": Contender("ours"),
    "loop": Contender("plain", skips=("skew", "wide")),
    "torch": Contender("pytorch"),
}
