"""The processes of a JAX job. Implements `Group`.

A collective may not run beside the training step's own, so this goes through the key-value store of
JAX's coordination service, for which JAX has no public name. That store ends with the job.
"""

import functools
import json
import time
from contextlib import suppress
from typing import Any

import jax
from jax._src.distributed import global_state

from mploader.distributed.waits import OnWait, closed_by, for_collective

_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.05


class _StoreChannel:
    timeout = 1800.0
    """JAX has none for collectives, so this is Gloo's."""

    def __init__(self, name: str) -> None:
        self._name, self._round = f"mploader/{name}", 0
        self._client = global_state.client
        self._rank, self._size = jax.process_index(), jax.process_count()

    def connect(self, on_wait: OnWait) -> None:
        self.exchange([], on_wait)

    def exchange(self, own: Any, on_wait: OnWait) -> list[Any]:
        self._round += 1
        delay, left = _POLL_SECONDS, dict[int, str]()
        self._client.key_value_set(f"{self._name}/{self._round}/{self._rank}", json.dumps(own))
        while len(found := self._read(self._round)) < self._size:
            if left:  # Read before the round, since a rank may leave as soon as that is whole.
                raise closed_by(left[0])
            on_wait(lambda: [rank for rank in range(self._size) if rank not in found])
            time.sleep(delay)
            delay = min(2 * delay, _LONGEST_POLL_SECONDS)
            left = self._read("left") if delay == _LONGEST_POLL_SECONDS else {}
        # All have come to this round, and so have read the last.
        self._client.key_value_delete(f"{self._name}/{self._round - 1}/{self._rank}")
        return [json.loads(found[rank]) for rank in range(self._size)]

    def _read(self, folder: int | str) -> dict[int, str]:
        pairs = self._client.key_value_dir_get(f"{self._name}/{folder}/")
        return {int(key.rpartition("/")[2]): text for key, text in pairs}

    def leave(self) -> None:
        if global_state.client is self._client:
            with suppress(jax.errors.JaxRuntimeError):  # Another was first, or the job is ending.
                self._client.key_value_set(f"{self._name}/left/0", str(self._rank))


@functools.cache
def _gathering() -> _StoreChannel:
    return _StoreChannel("gather")


class JaxGroup:
    framework = "jax"

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self.members = tuple(range(self.size))

    def gather(self, own: Any, purpose: str) -> list[Any]:
        check = functools.partial(for_collective(purpose).check, timeout=_StoreChannel.timeout)
        return _gathering().exchange(own, check)

    def first_said(self, name: str, text: str) -> str:
        try:
            global_state.client.key_value_set(f"mploader/{name}", text)
        except jax.errors.JaxRuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
        # The key is there, so this does not wait. JAX 0.4 has no `key_value_try_get`.
        milliseconds = int(1000 * _StoreChannel.timeout)
        return str(global_state.client.blocking_key_value_get(f"mploader/{name}", milliseconds))

    def channel(self, name: str) -> _StoreChannel:
        return _StoreChannel(name)
