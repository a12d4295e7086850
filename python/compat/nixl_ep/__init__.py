"""NIXL EP's interface on epmesh, for any hidden size and top-k, on a GPU or a CPU.

Importing it loads no library and starts no thread. docs/engines.md lists what has no effect and what raises.
"""

import torch
from _epmesh_compat.buffer import Config
from _epmesh_compat.streams import EventOverlap

from .buffer import Buffer

__all__ = ["Buffer", "Config", "EventOverlap", "topk_idx_t"]

topk_idx_t = torch.int64
