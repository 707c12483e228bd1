"""`Dataset.save`: running a dataset on workers, into a store."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from mploader.checkpoint.fields import read_state
from mploader.checkpoint.states import Tolerance
from mploader.distributed.rank_pipeline import RankPipeline
from mploader.errors import CheckpointError, Error, StoreExists
from mploader.graph import Position
from mploader.graph.node import Node, is_endless
from mploader.io.damage import Damage, require
from mploader.plan.rank_sharding import Share
from mploader.runtime.delivery.iterator import Elements
from mploader.runtime.engine import Engine
from mploader.runtime.pool.starting import Settings
from mploader.store.encoded_parts import EncodedPart, EncodedParts, EncodePart
from mploader.store.format.folder import (
    MANIFEST,
    Folder,
    is_part,
    part_name,
    read_sealed,
    sealed,
)
from mploader.store.format.part import Part
from mploader.store.keys.content_key import OpKey, difference, op_keys
from mploader.store.writer import Writer, sound_parts
from mploader.tools.sharing import control

_CONTENT_KEY = ".content-key"
"""Apart from the elements, so that the same elements give the same files."""


def save(
    root: Node,
    folder: Folder,
    workers: int | None,
    settings: Settings,
    compression: str | None,
    on_change: str,
    progress: Callable[[int], None] = lambda count: None,
) -> int:
    """Returns the number of elements. Workers encode, and need not see the folder."""
    require("pyarrow", "pyarrow", "a store")
    if is_endless(root):
        raise ValueError("an endless dataset cannot be saved; leave out repeat(), or use take")
    with settings.access.in_use():
        _check_free(folder)
        own, keys = RankPipeline(root, settings.seed, Share(), None), op_keys(root)

        with folder.writing() as is_ours:
            if not is_ours:
                raise Error(
                    f"another process is saving to {folder}; let one rank save, and the others wait"
                )
            _check_free(folder)
            done = list(sound_parts(files := folder.files()))
            own, start = (
                _going_on_after(done[-1][1], own, folder, on_change) if done else (own, None)
            )
            if done and on_change == "refuse":
                _check_unchanged(folder, keys)
            for name in files.keys() - map(part_name, range(len(done))):
                folder.remove(name)
            folder.write(_CONTENT_KEY, sealed({"ops": keys}))
            writer = Writer(folder, done)
            progress(writer.count)
            parts = EncodedParts(
                inputs=(own.root,),
                kernel=EncodePart(compression=compression),
                state_at=partial(own.checkpoints.save, 0),
            )
            engine = Engine(parts, workers, settings)
            with closing(engine), _refusing_misfits(folder):
                engine.last_epoch = 0
                control.announce(engine)
                position = [start, writer.count, writer.next_rows]
                for item in Elements(engine.deliver(0, position), None):
                    if isinstance(item, EncodedPart):
                        writer.write(item.data, item.part)
                    else:
                        progress(item)
            writer.finish()
    return writer.count


def _check_free(folder: Folder) -> None:
    names = folder.files()
    if MANIFEST in names:
        raise StoreExists(f"{folder} holds a finished store; delete it, or choose another path")
    if others := sorted(name for name in names if not is_part(name)):
        raise StoreExists(
            f"{folder} holds other files, such as {others[0]}; choose a new or empty folder"
        )


@contextmanager
def _refusing_misfits(folder: Folder) -> Iterator[None]:
    """A position inside a file that was rewritten is found to be void only when it is opened."""
    try:
        yield
    except CheckpointError as error:
        raise StoreExists(
            f"{folder} holds an unfinished store of something else; delete it, or choose another "
            f"path ({error})"
        ) from None


def _going_on_after(
    part: Part, own: RankPipeline, folder: Folder, on_change: str
) -> tuple[RankPipeline, Position]:
    """The pipeline by the rules that began the store, and the position in it."""
    with _refusing_misfits(folder):
        state = read_state(part.extra.get("state", {}))
        own = own.by_rules(state.fields.rules)
        # The content key compares them, and `on_change` may waive that.
        own.checkpoints.compares_files = False
        tolerance = Tolerance.FUNCTIONS if on_change == "continue" else Tolerance.NOTHING
        position = own.checkpoints.load(state, tolerance)[1]
        if state.fingerprint != own.checkpoints.fingerprint:
            raise CheckpointError("its batches had another size")
    return own, position


def _check_unchanged(folder: Folder, keys: list[OpKey]) -> None:
    change: str | None = "it has no record of the functions and data that began it"
    if (file := folder.file(_CONTENT_KEY)) is not None:
        with suppress(Damage):
            change = difference([OpKey(*each) for each in read_sealed(file)["ops"]], keys)
    if change is not None:
        raise StoreExists(
            f"{folder} holds an unfinished store, and to finish it could mix old elements with new "
            f"ones: {change}. Delete it to start again; or, if the elements so far are still right, "
            'pass on_change="continue" (to the command, --on-change continue).'
        )
