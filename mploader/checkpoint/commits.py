"""Going on at the commits of a state, where `from_hub` has found later ones.

The sources are made again, and the ops above them are put on those. The result is the pipeline that
the state's run had, and is checked against the state as any other is.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mploader.checkpoint.old.rules import standing_on
from mploader.errors import CheckpointError, SourceError
from mploader.graph.node import Node, walk
from mploader.io.remote.services.hub import MissingRevision
from mploader.ops.batch import form_of_nulls
from mploader.ops.shuffle.blocks import ShuffleRuns, rows_per_block
from mploader.ops.split import SplitPart
from mploader.ops.weighted_sample import WeightedSample
from mploader.plan.record_indexing import with_record_indexes
from mploader.sources.file_source import FileSource, RowFiles, Versioned
from mploader.sources.records.blocks import BlockReader


def _hub_of(node: Node) -> Versioned | None:
    return node.hub if isinstance(node, FileSource) else None


def commits_of(root: Node) -> dict[str, str]:
    """By the name of each dataset from the Hub."""
    return {hub.name: hub.commit for hub in filter(None, map(_hub_of, walk(root)))}


def at_commits(root: Node, commits: Mapping[str, str]) -> Node:
    """Nodes that are at those already, or whose dataset is not named, are not copied."""
    done: dict[Node, Node] = {}
    changed: dict[Node, Versioned] = {}
    """The nodes that stand on other files than they did."""
    for node in walk(root) if commits else ():
        hub = _hub_of(node)
        if hub is not None and (commit := commits.get(hub.name, hub.commit)) != hub.commit:
            assert isinstance(node, FileSource)
            done[node] = source = _made_again(node, hub._replace(commit=commit))
            if [f.version for f in source.file_list] != [f.version for f in node.file_list]:
                changed[node] = hub._replace(commit=commit)
            continue
        done[node] = standing_on(done, node)
        below = (changed.get(each) for each in (*node.inputs, node.traits.helper) if each)
        if hub := next(filter(None, below), None):
            changed[node], done[node] = hub, _fitted(done[node], hub)
    return done.get(root, root)


def with_other_datasets(
    error: CheckpointError, root: Node, commits: Mapping[str, str]
) -> CheckpointError:
    """A refusal speaks of files, where the cause may be another config, split or revision."""
    own = commits_of(root)
    saved, now = sorted(commits.keys() - own.keys()), sorted(own.keys() - commits.keys())
    if saved and now:
        error.args = (f"the state is of {saved[0]}, and from_hub now has {now[0]}: {error}",)
    return error


def _unfit(hub: Versioned, reason: str) -> CheckpointError:
    return CheckpointError(
        f"the state was saved at an earlier commit of {hub.name}, and {reason}. To resume, give "
        f'from_hub that commit: revision="{hub.commit}"'
    )


def _made_again(node: FileSource, hub: Versioned) -> FileSource:
    try:
        source: Any = hub.at(hub.commit)
    except MissingRevision:
        assert node.hub is not None
        raise CheckpointError(
            f"the state was saved at commit {hub.commit} of {hub.name}, which is no longer on the "
            "Hub. If only the history was squashed, and the files are the same, resume with "
            f'revision="{node.hub.commit}"'
        ) from None
    except SourceError as error:
        raise SourceError(f"the state is at commit {hub.commit} of {hub.name}: {error}") from None
    if node.indexed:
        source = with_record_indexes(source)
    elif isinstance(node, BlockReader) and isinstance(source, BlockReader) and node.separate:
        source = source.with_separate_blocks()
    if (source.kind, source.indexed) != (node.kind, node.indexed):
        raise _unfit(hub, "its files were in another format there")
    made: FileSource = dataclasses.replace(source, identity=node.identity)
    return made


def _fitted(node: Node, hub: Versioned) -> Node:
    """With what its method would have taken from these inputs."""
    if isinstance(node, SplitPart):
        # Its other parts belong to loaders that have no state, and would overlap with this one.
        raise _unfit(hub, "split has divided the rows of the latest")
    if isinstance(node, WeightedSample):
        raise _unfit(hub, "the weights of weighted_sample are for the rows of the latest")
    if isinstance(node, ShuffleRuns) and isinstance(node.input, RowFiles):
        return dataclasses.replace(node, rows=rows_per_block(node.input))
    if (form := getattr(node, "form", None)) is None or form.schema is None:
        return node
    # Ops that batch by a size or a key stand on one that pairs each element with that.
    schemas = (form_of_nulls(each).schema for each in (node.input, *node.input.inputs[:1]))
    schema = next((each for each in schemas if each is not None), form.schema)
    changes: Any = {"form": form._replace(schema=schema)}
    return dataclasses.replace(node, **changes)
