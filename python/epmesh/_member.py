"""A group that looks after itself."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from . import _abi
from ._device import Device
from ._errors import BadInputError
from ._group import Group
from ._library import block, callback, check, lib, opened, ranks_from, wait
from ._mesh import Mesh
from ._transfer import Endpoint, weights_callback


@dataclass(frozen=True)
class SyncResult:
    """How a rank goes on.

    Attributes:
        round: the number of the round to take next, from 0.
        committed: the round stood. Otherwise discard its results and, unless `joined`, take it again.
        joined: this rank is new, or was dropped and is back. It goes on from `round` and `value`.
        value: what the last round that stood gave to `sync`, if `joined`.
        left: this rank has left as it asked to.
        moved: how many replicas ranks hold now and did not before.
        lost: if the tables were planned again, the experts of each layer that no rank held any more.
    """

    round: int
    committed: bool
    joined: bool
    value: bytes
    left: bool
    moved: int
    lost: list[list[int]]


def _result(of: _abi.SyncResult) -> SyncResult:
    value, lost = _abi.from_bytes(of.value), _abi.from_table(of.lost)
    return SyncResult(of.round, bool(of.committed), bool(of.joined), value, bool(of.left), of.moved, lost)


class Member(Group):
    """A group that survives failures, admits ranks and rebalances by itself.

    Take steps in rounds, such as the layers of one token, and call `sync` after each, in place of `mask`, `activate`,
    `agree` and `Placement.set`. The constructor is the same for a first start, a new rank and a restart. It returns
    once this rank has been admitted and has its weights. The callbacks run within it and within `sync`, may take as
    long as they need, and must not call the group.

    Args:
        peers: as for a Group. A mesh need only start with this rank.
        max_local_experts: the most experts that one rank may hold, which decides how few ranks can serve.
        load: `load(layer, expert)` reads an expert's weights, when no peer can send them.
        keep: `keep(layer, experts)` gives those that this rank holds from now on, in the order of a step's rows.
        layers: the number of placements.
        min_replicas: of each expert, as far as there is room.
        spare: further replicas, for the busiest experts.
        host: keeps an expert's replicas apart. The default is the machine's name.
        endpoint: carries weights between ranks. Without one, every replica is loaded.
        weights: goes with `endpoint`. `weights(layer, expert)` returns the expert's tensors, to be sent or filled.
            It makes and keeps them if there are none.
        settings: those of a Group. `members` must all be ready for the group to start when nobody serves yet.

    Attributes:
        placements: that of each layer. They stay the same objects, so captured graphs stay valid.
        latest: the result of joining, and then of the latest `sync`.
    """

    latest: SyncResult

    def __init__(
        self,
        peers: Mesh | dist.ProcessGroup | None = None,
        *,
        max_local_experts: int,
        load: Callable[[int, int], object],
        keep: Callable[[int, list[int]], object],
        layers: int = 1,
        min_replicas: int = 1,
        spare: int = 0,
        host: str = "",
        endpoint: Endpoint | None = None,
        weights: Callable[[int, int], Sequence[Tensor]] | None = None,
        **settings: Any,
    ) -> None:
        def keep_experts(layer: int, experts: Any) -> None:
            keep(layer, _abi.from_list(experts.contents))

        self._endpoint = endpoint
        self._in_use: list[object] = []  # the memory that `weights` has given during a call
        self._join = _abi.sized(
            _abi.JoinConfig,
            layers=layers,
            min_replicas=min_replicas,
            spare=spare,
            host=host.encode(),
            load=callback(_abi.Load, load),
            keep=callback(_abi.Keep, keep_experts),
        )
        if endpoint is not None and weights is not None:
            self._join.endpoint = endpoint._handle.value
            self._join.weights = weights_callback(endpoint, weights, self._in_use)
        elif endpoint is not None or weights is not None:
            raise BadInputError("epmesh: endpoint and weights go together: give both, or neither")
        super().__init__(peers, max_local_experts=max_local_experts, **settings)
        self.placements = [self.placement, *map(self._placement_of, range(1, layers))]

    def _open(self, config: _abi.GroupConfig, device: Device) -> int:
        self._join.group, self._join.stream = ctypes.pointer(config), device.stream()
        with block(_abi.SyncResult) as result:
            mesh = self.mesh._handle.value
            handle = opened(lambda group: lib.join(mesh, byref(self._join), wait(), group, byref(result)))
            self.latest = _result(result.contents)
        self._in_use.clear()
        return handle

    def sync(self, value: bytes = b"", *, rebalance: bool = False, leave: bool = False) -> SyncResult:
        """Ends a round. If nothing has happened it costs a barrier. On a GPU it first waits for the current stream.

        All ranks call it after the same step, or as soon as a call has raised a PartialError and the other steps in
        flight are combined. Unless the call is refused, an error means that the others go on without this rank.

        Args:
            value: this rank's state after the round, of up to 64 KiB, for ranks that join.
            rebalance: moves experts to even out the load, if the round stands. It is enough that one rank asks.
            leave: hands over this rank's experts and leaves, if the round stands. A job ends with all ranks leaving.
        """
        self._state.device.synchronize()
        request = _abi.sized(_abi.SyncRequest, value=_abi.to_bytes(value), rebalance=rebalance, leave=leave)
        with block(_abi.SyncResult) as result:
            check(lib.sync(self._handle.value, byref(request), wait(), byref(result)))
            self.latest = _result(result.contents)
        self._in_use.clear()
        return self.latest

    def waiting(self) -> list[int]:
        """Returns the ranks that are ready to join in the next `sync`."""
        return ranks_from(lib.waiting, self._handle.value)
