"""Taking the last ops that only make values off a pipeline, which leaves its positions as they are."""

from mploader.graph.kernel import Elementwise
from mploader.graph.node import Node, with_inputs
from mploader.ops.batch import Batch
from mploader.ops.concatenate import Concatenate
from mploader.ops.repeat import Repeat
from mploader.ops.slice import Slice
from mploader.ops.zip import Zip
from mploader.plan.nodes.lane_steps import AgreedSteps, LaneSteps
from mploader.plan.nodes.lanes import Lanes
from mploader.plan.nodes.rank_share import RankShare
from mploader.plan.nodes.remainder import Fillers

_NEVER_READ_VALUES = (Slice, Repeat, Concatenate, Zip, RankShare, Fillers, LaneSteps, AgreedSteps)


class Stripping:
    """Goes from the last op down to the first that reads values. `skip` and `trace` each derive one."""

    def __init__(self) -> None:
        self._done = dict[Node, Node]()

    def __call__(self, node: Node) -> Node:
        if node not in self._done:
            self._done[node] = self.stripped(node)
        return self._done[node]

    def stripped(self, node: Node) -> Node:
        if isinstance(node, Elementwise):
            return self(node.input)
        if isinstance(node, Batch):
            return self.only_cutting(node, self(node.input))
        if isinstance(node, Lanes):
            return node.with_body(self(node.input))
        if isinstance(node, _NEVER_READ_VALUES):
            return with_inputs(node, map(self, node.inputs))
        return self.kept(node)

    def only_cutting(self, batch: Batch, below: Node) -> Node:
        """What cuts `below` where the batch would, and stacks nothing."""
        raise NotImplementedError

    def kept(self, node: Node) -> Node:
        """What stands for an op that has to run, with all its inputs."""
        return node
