"""How much may be dropped so that all ranks take the same number of steps."""

from enum import Enum

from mploader.errors import Error

CHOICES = (
    'Pass remainder="pad" for every element and equal steps, where loader.padding marks the repeats; '
    'remainder="keep" for every element once; or remainder="drop" to leave these out.'
)


class MayDrop(Enum):
    ANYTHING = 'the user has passed remainder="drop", or nothing is dropped'
    LAST_ROUND = "the order is new in each epoch, so a later one makes up for it"
    NOTHING = "the same elements would be lost in every epoch"

    def refuses(self, is_first_round: bool) -> bool:
        """For a round in which some rank has no element."""
        return self is MayDrop.NOTHING or (self is MayDrop.LAST_ROUND and is_first_round)


def short_round(count: int, world_size: int, is_first_round: bool) -> Error:
    found = f"only {count:,} element(s) or batch(es) for {world_size:,} ranks"
    if is_first_round:
        return Error(f"the epoch has {found}, so equal steps would leave it empty. {CHOICES}")
    return Error(
        f"the epoch's last round has {found}. The order is the same in each epoch, so equal steps "
        f"would leave those out for good. {CHOICES}"
    )
