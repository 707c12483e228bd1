"""MosaicML's own writer and reader of MDS shards, without the rest of its library.

Its packages import torchvision, transformers and more as they are opened, so they are entered here
without running their `__init__.py`. Brotli and Snappy, which the tests lack, are stand-ins meanwhile.
"""

import importlib.util
import json
import sys
import time

for _name in ("streaming", "streaming.base"):
    sys.modules[_name] = importlib.util.module_from_spec(importlib.util.find_spec(_name))

_LACKING = [name for name in ("brotli", "snappy") if importlib.util.find_spec(name) is None]
# torch is imported first, so that nothing but `streaming` can take a stand-in for the library.
importlib.import_module("torch.distributed")
sys.modules.update({name: type(sys)(name) for name in _LACKING})
try:
    from streaming.base.compression import decompress
    from streaming.base.format import JSONWriter, MDSWriter
    from streaming.base.format.base import writer as _writing
    from streaming.base.local import LocalDataset
    from streaming.base.util import merge_index
finally:
    for _name in _LACKING:
        del sys.modules[_name]

_writing.sleep = lambda _: time.sleep(0.005)  # It waits for its threads a second at a time.

__all__ = ["JSONWriter", "LocalDataset", "merge_index", "unpack", "write"]


def write(folder, columns, samples, **options):
    with MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


def unpack(folder, most=None):
    """Puts plain shards beside the compressed ones, as a `StreamingDataset` does. Returns the latter."""
    shards = json.loads((folder / "index.json").read_text())["shards"][:most]
    for shard in shards:
        packed = (folder / shard["zip_data"]["basename"]).read_bytes()
        (folder / shard["raw_data"]["basename"]).write_bytes(
            decompress(shard["compression"], packed)
        )
    return [folder / shard["zip_data"]["basename"] for shard in shards]
