"""One rank's connections to the others."""

from __future__ import annotations

from collections.abc import Iterable
from ctypes import byref
from typing import TYPE_CHECKING, Literal, cast

import torch
import torch.distributed as dist

from . import _abi, _device
from ._errors import BadInputError, Error, choose
from ._library import Handle, Resource, check, lib, nanoseconds, opened, ranks_from, wait
from ._store import Rendezvous, Store, of_process_group

if TYPE_CHECKING:
    from typing_extensions import Self


def ranks_of(listed: Iterable[int]) -> list[int]:
    return sorted({_abi.integer("a rank", rank) for rank in _abi.entries(listed)})


class Closing(Resource):
    """A context manager that closes itself. Closing again does nothing, and any thread may do it."""

    _handle: Handle

    def close(self) -> None:
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Mesh(Closing):
    """One rank's connections to the others, on which groups and an endpoint are opened. Closing it closes those.

    The constructor returns when this rank is connected to all that start with it.

    Args:
        peers: where the ranks meet. A process group, by default the default one, gives `rank` and `ranks`, and only
            its store is used. A torch store needs them given, and serves one mesh: wrap it in a PrefixStore for more.
        rank: this rank's number.
        ranks: how many ranks start together, or a list of them with this one.
        max_ranks: bounds the ranks that can ever join. By default it is just above those that start.
        transport: how bytes travel. One that is named and cannot be had is an error.
        workers: UCX workers.
        channels: the endpoints of each worker to each peer.
        net_devices: as UCX_NET_DEVICES, which is the default: "lo", "eth0", "mlx5_0:1". The channels spread over
            several that are named here: "eth0,eth1".
        device: the GPU that this rank will use, if any. UCX then takes the NIC that is nearest to it.
        secret: what a peer must know. It is needless if only the job can read the store.
        timeout: the seconds to wait for a peer that is not itself waiting for another.
    """

    rank: int
    max_ranks: int

    def __init__(
        self,
        peers: dist.ProcessGroup | Store | None = None,
        *,
        rank: int | None = None,
        ranks: int | Iterable[int] | None = None,
        max_ranks: int | None = None,
        transport: Literal["auto", "shm", "tcp", "rma"] = "auto",
        workers: int = 1,
        channels: int = 1,
        net_devices: str | None = None,
        device: torch.device | str = "cpu",
        secret: str = "",
        timeout: float = 30.0,
    ) -> None:
        if hasattr(peers, "compare_set"):
            if rank is None or ranks is None:
                raise BadInputError(f"epmesh: a store needs both rank and ranks, but they are {rank} and {ranks}")
            place = Rendezvous(cast(Store, peers), "epmesh/")
        elif rank is not None or ranks is not None:
            raise BadInputError("epmesh: a process group gives rank and ranks itself: leave them out, or give a store")
        else:
            place, rank, ranks = of_process_group(peers)
        self._members = ranks_of(ranks) if isinstance(ranks, Iterable) else list(range(_abi.integer("ranks", ranks)))
        self.rank = _abi.integer("rank", rank)
        self.max_ranks = _abi.integer("max_ranks", max_ranks or max(self._members, default=0) + 1)
        where = _device.find(device)
        gpu = where.open() if where.on_gpu else None
        config = _abi.sized(
            _abi.MeshConfig,
            store=place.handle.value,
            rank=rank,
            members=_abi.to_list(self._members),
            max_ranks=self.max_ranks,
            transport=choose("transport", transport, _abi.TRANSPORTS),
            workers=workers,
            channels=channels,
            net_devices=net_devices.encode() if net_devices else None,
            device=gpu.value if gpu else 0,
            secret=secret.encode(),
            timeout_ns=nanoseconds(timeout),
        )
        try:
            self._handle = Handle(opened(lib.mesh_connect, byref(config), wait()), place)
        except Error as error:
            raise error from next(iter(place.errors), None)

    def peers(self) -> list[int]:
        """Returns the other ranks that are connected now. A new one takes no steps until a group activates it."""
        return ranks_from(lib.mesh_peers, self._handle.value)

    def disconnect(self, ranks: Iterable[int]) -> None:
        """Closes the connections to ranks, which can connect again. Mask them first, or groups see them fail."""
        check(lib.mesh_disconnect(self._handle.value, byref(_abi.to_list(ranks))))

    def set_timeout(self, seconds: float) -> None:
        """Changes the timeout, also for waits in progress."""
        check(lib.mesh_set_timeout(self._handle.value, nanoseconds(seconds)))
