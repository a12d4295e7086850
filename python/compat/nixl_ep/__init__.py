"""NIXL EP's interface on epmesh, for any hidden size and top-k, on a GPU or a CPU.

Importing it loads no library and starts no thread. docs/engines.md lists what has no effect and what raises.
"""

import torch
from _epmesh_compat.buffer import Config

from .buffer import Buffer
from .utils import EventOverlap

__all__ = ["Buffer", "Config", "EventOverlap", "topk_idx_t"]

topk_idx_t = torch.int64
