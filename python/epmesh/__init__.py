"""Expert-parallel dispatch and combine for PyTorch.

    with epmesh.Group(process_group, experts=256, top_k=8, hidden=7168, max_tokens=128, wire="fp8") as group:
        step = group.dispatch(x, topk_ids, topk_weights)
        run_experts(step.output, step.input, step.scales, step.counts, step.offsets)
        y = step.combine()

The runtime is libepmesh.so, from beside this package or from $EPMESH_LIBRARY. It is loaded at its first use, so a
process may import the package and then fork. Every call releases the GIL, and Ctrl-C ends one that waits.
"""

import importlib
from types import ModuleType

from ._errors import BadInputError, ClosedError, Error, OutOfOrderError, PartialError
from ._group import Agreement, Group, PeerStats, Stats
from ._member import Member, SyncResult
from ._mesh import Mesh
from ._placement import Placement, plan
from ._placement_file import PlacementFile
from ._routes import Routes, Rows
from ._step import Step
from ._transfer import Endpoint, Region, Request

__all__ = [
    "Agreement",
    "BadInputError",
    "ClosedError",
    "Endpoint",
    "Error",
    "Group",
    "Member",
    "Mesh",
    "OutOfOrderError",
    "PartialError",
    "PeerStats",
    "Placement",
    "PlacementFile",
    "Region",
    "Request",
    "Routes",
    "Rows",
    "Stats",
    "Step",
    "SyncResult",
    "plan",
]


def __getattr__(name: str) -> ModuleType:
    """Imports epmesh.transformers at its first use, since only it needs Transformers."""
    if name == "transformers":
        return importlib.import_module(".transformers", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
