"""`Dataset.save`: running a dataset on workers, into a store."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from mploader.columns.types import Column
from mploader.coordinator.pools import Settings
from mploader.delivery.iterator import Elements
from mploader.errors import CheckpointError, Error, StoreExists
from mploader.graph import Chunk, Position
from mploader.graph.node import Node, is_endless
from mploader.ops.content_key import content_key
from mploader.ops.whole_chunks import WholeChunks
from mploader.planning.rank_pushdown import Share
from mploader.planning.record_indexing import make_scans
from mploader.ranks.pipeline import RankPipeline
from mploader.session import Session
from mploader.sources.formats.store.folder import MANIFEST, Folder, is_part, part_name
from mploader.sources.formats.store.part import Part
from mploader.sources.formats.store.writer import Writer, sound_parts
from mploader.sources.io.damage import require


def save(
    root: Node,
    folder: Folder,
    workers: int | None,
    settings: Settings,
    compression: str | None,
    progress: Callable[[int], None] = lambda count: None,
) -> int:
    """Returns the number of elements. This process writes, so workers need not see the folder."""
    require("pyarrow", "pyarrow", "a store")
    if is_endless(root):
        raise ValueError("an endless dataset cannot be saved; leave out repeat(), or use take")
    with settings.access.in_use():
        _check_free(folder)
        make_scans(root)
        own, key = RankPipeline(root, settings.seed, Share(), None), content_key(root)

        def content(chunk: Chunk) -> tuple[Column, dict[str, Any]]:
            return chunk.column, {"state": own.checkpoints.save(0, chunk.end()()), "content": key}

        with folder.writing() as is_ours:
            if not is_ours:
                raise Error(
                    f"another process is saving to {folder}; let one rank save, and the others wait"
                )
            _check_free(folder)
            done = list(sound_parts(files := folder.files()))
            start = _position_after(done[-1][1], own, key, folder) if done else None
            for name in files.keys() - map(part_name, range(len(done))):
                folder.remove(name)
            writer = Writer(folder, done, compression, content)
            progress(count := writer.count)
            with closing(Session(WholeChunks(inputs=(own.root,)), workers, settings)) as session:
                session.stop_after(0)
                for chunk in Elements(session.start_epoch(0, start), session):
                    writer.add(chunk)
                    progress(count := count + len(chunk))
            writer.finish()
    return count


def _check_free(folder: Folder) -> None:
    names = folder.files()
    if MANIFEST in names:
        raise StoreExists(f"{folder} holds a finished store; delete it, or choose another path")
    if others := sorted(name for name in names if not is_part(name)):
        raise StoreExists(
            f"{folder} holds other files, such as {others[0]}; choose a new or empty folder"
        )


def _position_after(part: Part, own: RankPipeline, key: str, folder: Folder) -> Position:
    state = part.extra.get("state", {})
    try:
        position = own.checkpoints.load(state)[1]
        if state["fingerprint"] != own.checkpoints.fingerprint:
            raise CheckpointError("its batches had another size")
        if part.extra["content"] != key:
            raise CheckpointError("its padding values, or its data in memory, were others")
    except CheckpointError as error:
        raise StoreExists(
            f"{folder} holds an unfinished store of something else; delete it, or choose another "
            f"path ({error})"
        ) from None
    return position
