"""An op that says nothing of lanes, ranks or its order is refused, or run in the way that is always right."""

import pytest

from mploader import Dataset, Loader
from mploader.graph.kernel import Kernel
from mploader.graph.node import Indexed, Stream, Traits

NUMBERS = Dataset.range(9).filter(lambda x: x != 4)


class NewKernel(Kernel):
    kind = "new_op"

    def apply(self, chunk, context):
        return chunk


class NewStream(Stream):
    kind = "new_op"

    def stream(self, context, position):
        return context.open(self.input, position)


class NewIndexed(NewStream, Indexed):
    pass


class Declared(NewStream):
    runs_in_lanes = True


class Random(NewStream):
    traits = Traits(random=True)


@pytest.mark.parametrize("op", [NewKernel, NewStream, NewIndexed])
def test_a_new_op_is_refused_before_and_after_lanes(op):
    with pytest.raises(ValueError, match="new_op on a stream would apply to each lane by itself"):
        NUMBERS._then(op, None).batch(2).lanes(2)
    with pytest.raises(ValueError, match="new_op cannot come after lanes"):
        NUMBERS.lanes(2)._then(op, None)


def test_an_op_that_declares_it_runs_in_lanes():
    assert list(NUMBERS._then(Declared, None).lanes(2)) == [0, 1, 2, 3, 6, 5, 8, 7]


def test_ranks_pick_their_shares_after_a_new_op():
    dataset = NUMBERS._then(NewKernel, None)
    shares = [list(Loader(dataset, 0, rank=rank, world_size=2)) for rank in range(2)]
    assert shares == [[0, 2, 5, 7], [1, 3, 6, 8]]


def test_a_new_random_op_is_taken_to_reshuffle():
    with pytest.raises(ValueError, match="skip follows new_op"):
        NUMBERS._then(Random, None).skip(1)
