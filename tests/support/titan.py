"""torchtitan's own classes, under the torch that the tests have.

torchtitan is made for torch 2.15. Its data package imports its models, and one of those imports two
names that are new in that torch, for pipelines of experts. They are stand-ins while it is imported.
"""

import contextlib
from unittest import mock

from torch.distributed import pipelining

_NEWER = ["analyze_pipeline_activation_liveness", "PipelineStageInfo"]

with contextlib.ExitStack() as stack:
    for name in _NEWER:
        if not hasattr(pipelining, name):
            stack.enter_context(mock.patch.object(pipelining, name, object, create=True))
    from torchtitan.components.data import TokenizedTrainingMicrobatch
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.tokenizer import HuggingFaceTokenizer

    from mploader.torchtitan import DataLoader

__all__ = ["BaseDataLoader", "DataLoader", "HuggingFaceTokenizer", "TokenizedTrainingMicrobatch"]
