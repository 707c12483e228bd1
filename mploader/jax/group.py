"""The processes of a JAX job. Implements `Group`.

A collective may not run beside the training step's own, so this goes through the key-value store of
JAX's coordination service, for which JAX has no public name.
"""

import functools
import json
import threading
import time

import jax
from jax._src.distributed import global_state

_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.05


class _StoreChannel:
    def __init__(self, name: str) -> None:
        self._name, self._round = f"mploader/{name}", 0
        self._client = global_state.client
        self._rank, self._size = jax.process_index(), jax.process_count()

    def texts(self, own: str) -> list[str]:
        self._round += 1
        folder, delay = f"{self._name}/{self._round}/", _POLL_SECONDS
        self._client.key_value_set(f"{folder}{self._rank}", own)
        while len(found := self._client.key_value_dir_get(folder)) < self._size:
            time.sleep(delay)
            delay = min(2 * delay, _LONGEST_POLL_SECONDS)
        # All have come to this round, and so have read the last.
        self._client.key_value_delete(f"{self._name}/{self._round - 1}/{self._rank}")
        return [text for _, text in sorted(found, key=lambda item: int(item[0].rpartition("/")[2]))]

    def exchange(self, numbers: list[int]) -> list[list[int]]:
        return list(map(json.loads, self.texts(json.dumps(numbers))))


@functools.cache
def _gathering() -> _StoreChannel:
    return _StoreChannel("gather")


class JaxGroup:
    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()

    def gather(self, text: str) -> list[str]:
        return _gathering().texts(text)

    def first_said(self, name: str, text: str) -> str:
        try:
            global_state.client.key_value_set(f"mploader/{name}", text)
        except jax.errors.JaxRuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
        return str(global_state.client.key_value_try_get(f"mploader/{name}"))

    def connect(self, name: str, cancelled: threading.Event) -> _StoreChannel:
        return _StoreChannel(name)
