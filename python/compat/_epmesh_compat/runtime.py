"""A buffer's connections, its mask, and the groups that it opens.

A buffer is given no shape, so it opens a group when a dispatch first shows one. Its callers also change the mask
without waiting for any peer, whereas activating a rank takes both sides. So the runtime notes which ranks are wanted,
and brings each group into line at its next step. A group whose steps have been captured may get no further call, so
that one is brought into line at once.
"""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import epmesh
import torch
from torch import Tensor

from . import streams

if TYPE_CHECKING:
    from .low_latency import Handle

# Ranks may load weights and compile for minutes before they connect, and again before their first step.
START_SECONDS = 600.0
_DRAIN_SECONDS = 2.0
_REDIAL_SECONDS = 5.0

# Gives this rank's greeting to the ranks, and returns theirs.
Exchange = Callable[[list[int], str], list[str]]


class Shape(NamedTuple):
    """What all ranks of a group share."""

    layout: str
    dtype: str
    hidden: int
    top_k: int
    experts: int
    tokens: int


_NO_ROWS = Shape("contiguous", "bfloat16", 1, 1, 1, 1)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class _Records:
    """The mesh's store. Engines replace theirs at each resize, so the mesh gets copies of its peers' records."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self._lock = threading.Lock()

    def compare_set(self, key: str, expected_value: str, desired_value: str, /) -> bytes:
        with self._lock:
            if expected_value != desired_value and self.values.get(key, "") == expected_value:
                self.values[key] = desired_value
            return self.values.get(key, "").encode()


class Channel:
    """A group, with the state of its members and steps.

    Attributes:
        named: the ranks that it has tried to activate, and has not masked since. Those that are not active have failed.
        met: the ranks that are past their first step in it.
        steps: the low-latency steps in flight, oldest first.
        captured: a CUDA graph has steps of it.
        drained_until: the time before which ranks can be masked at once, since they have had time for their last step.
        version: that of the runtime's mask when the group was last in line with it.
    """

    def __init__(self, mesh: epmesh.Mesh, name: str, shape: Shape, device: torch.device) -> None:
        settings: dict[str, Any] = {"layout": shape.layout, "stream_only": shape.layout != "batched"}
        self.group = epmesh.Group(
            mesh,
            name=name,
            experts=shape.experts,
            top_k=shape.top_k,
            hidden=shape.hidden,
            max_tokens=shape.tokens,
            dtype=getattr(torch, shape.dtype),
            device=device,
            members=[mesh.rank],
            spread_over_all=True,
            **settings,
        )
        self.shape, self.on_gpu = shape, device.type == "cuda"
        self.named, self.met = {mesh.rank}, {mesh.rank}
        self.steps: list[Handle] = []
        self.captured, self.drained_until, self.version = False, 0.0, -1

    def failed(self) -> set[int]:
        return self.named - set(self.group.active())


class Runtime:
    """One rank's side of a buffer. With `shrink`, steps go on without the ranks that fail, and otherwise they raise."""

    def __init__(self, rank: int, ranks: int, timeout: float, shrink: bool) -> None:
        self.rank, self.ranks, self.shrink, self._timeout = rank, ranks, shrink, timeout
        self._records = _Records()
        self._mesh = epmesh.Mesh(
            self._records, rank=rank, ranks=[rank], max_ranks=ranks, device=streams.current_device(), timeout=timeout
        )
        self._own_records = dict(self._records.values)
        # A mesh connects to a rank when a group activates it, which is all that the first of these is for.
        self._connections = Channel(self._mesh, "connections", _NO_ROWS, torch.device("cpu"))
        self._barriers = Channel(self._mesh, "barriers", _NO_ROWS, torch.device("cpu"))
        self._channels: dict[Shape, Channel] = {}
        self._shapes: list[Shape] = []  # also those that only other ranks have used; the fewest tokens first
        self._changing_timeout = threading.Lock()
        self._latest: Channel | None = None
        # These are replaced and never changed, since another thread may connect ranks during a step.
        self.connected = self.wanted = frozenset({rank})
        self._version = 0

    def close(self) -> None:
        for channel in self._all():
            channel.group.close()
        self._mesh.close()

    def _all(self) -> list[Channel]:
        return [self._barriers, *self._channels.values()]

    def _others(self, ranks: Iterable[int]) -> set[int]:
        others = {int(rank) for rank in ranks} - {self.rank}
        for rank in others:
            if not 0 <= rank < self.ranks:
                raise epmesh.BadInputError(f"epmesh: rank {rank} is outside the buffer's 0..{self.ranks - 1}")
        return others

    @contextlib.contextmanager
    def _timeouts(self, to_connect: float, to_call: float) -> Iterator[None]:
        """Sets how long an activation waits for a rank to connect, and then for it to make the same call.

        The mesh has one timeout for both, but the first wait reads it only at its start. So it is changed once the
        activation is under way. If another thread is doing this, its timeouts hold.
        """

        def set_timeout(seconds: float) -> None:
            with contextlib.suppress(epmesh.ClosedError):
                self._mesh.set_timeout(seconds)

        with contextlib.ExitStack() as undo:
            if self._changing_timeout.acquire(blocking=False):
                undo.callback(self._changing_timeout.release)
                undo.callback(set_timeout, self._timeout)
                set_timeout(to_connect)
                raising = threading.Timer(min(to_connect / 10, 1), set_timeout, [max(to_call, self._timeout)])
                raising.start()
                undo.callback(raising.join)
                undo.callback(raising.cancel)
            yield

    def tolerate(self, error: epmesh.PartialError) -> None:
        """Raises the error, unless the caller learns of it from the mask."""
        if not self.shrink or "mismatch" in error.causes:
            raise error

    # ---- Members ----

    def connect(self, ranks: Iterable[int], exchange: Exchange, activate: bool = True) -> None:
        """Connects to ranks, which must name this one too. It skips those that are connected."""
        new = sorted(self._others(ranks) - (self.connected & set(self._mesh.peers())))
        captured = [channel.shape for channel in self._channels.values() if channel.captured and activate]
        ours = json.dumps({"records": self._own_records, "shapes": self._shapes, "activating": captured})
        greetings = [json.loads(greeting) for greeting in exchange(new, ours)]
        for greeting in greetings:
            self._records.values.update(greeting["records"])
            self._shapes = sorted({*self._shapes, *(Shape(*shape) for shape in greeting["shapes"])})
        with self._timeouts(self._timeout, START_SECONDS):
            self._connections.group.activate(new)
        for channel in self._all():
            channel.named, channel.met = channel.named - set(new), channel.met - set(new)
        self.connected |= set(new)
        self._want(self.wanted | set(new) if activate else self.wanted - set(new))
        if activate:
            for shape in {Shape(*shape) for greeting in greetings for shape in greeting["activating"]}:
                self._open(shape, streams.current_device()).captured = True
            self._align_captured()

    def disconnect(self, ranks: Iterable[int]) -> None:
        leaving = self._others(ranks)
        self.connected -= leaving
        self._want(self.wanted - leaving)
        for channel in self._connections, *self._all():
            if not channel.steps:
                self._mask(channel, leaving)
        self._mesh.disconnect(leaving)

    def mask(self, rank: int) -> None:
        if rank == self.rank:
            raise epmesh.BadInputError(f"epmesh: rank {rank} cannot mask itself: mask the others")
        self._want(self.wanted - self._others([rank]))
        for channel in self._all():
            if channel.captured and not channel.steps:
                self._mask(channel, {rank})

    def unmask(self, ranks: Iterable[int]) -> None:
        back = self._others(ranks)
        if unknown := back - self.connected:
            raise epmesh.BadInputError(f"epmesh: ranks {sorted(unknown)} cannot be unmasked: connect them first")
        for channel in self._all():
            channel.named -= channel.failed() & back
        self._want(self.wanted | back)
        # Engines unmask ranks one by one in rising order, but all must be activated in one call.
        if back and all(rank < max(back) for rank in self.connected - self.wanted):
            self._align_captured()

    def _want(self, ranks: frozenset[int]) -> None:
        self.wanted = ranks
        self._version += 1

    def live(self) -> set[int]:
        """Returns the wanted ranks that have failed in no group."""
        return set(self.wanted).difference(*(channel.failed() for channel in self._all()))

    def _mask(self, channel: Channel, ranks: set[int]) -> None:
        if active := ranks & set(channel.group.active()):
            if channel.on_gpu:
                streams.synchronize()
            if channel.shape != _NO_ROWS:
                self._drain(channel, active)
            channel.group.mask(active)
            channel.named -= active

    def _drain(self, channel: Channel, ranks: set[int]) -> None:
        """Gives ranks time to read their last combine, which masking them would cut off, unless they leave sooner.

        Engines pass no barrier with a rank that they remove, so there is no knowing when it has finished.
        """
        start = time.monotonic()
        while start > channel.drained_until and not ranks.isdisjoint(self._mesh.peers()):
            if (now := time.monotonic()) > start + _DRAIN_SECONDS:
                # Engines mask many ranks, in a call for each. A graph may be replayed at any time.
                channel.drained_until = now + _DRAIN_SECONDS if channel.captured else math.inf
            time.sleep(0.002)

    def _align_captured(self) -> None:
        for shape in sorted(self._channels):
            if self._channels[shape].captured:
                self._align(self._channels[shape])

    def _align(self, channel: Channel) -> None:
        """Masks and activates ranks in a group, so that it has the live ones."""
        version, live = self._version, self.live()
        joining = live - channel.named
        if channel.steps and not joining:  # a mask is this rank's alone, so it must wait for the steps to end
            return
        if streams.capturing() and live != set(channel.group.active()):
            raise epmesh.OutOfOrderError("epmesh: the ranks have changed: take one step before capturing a graph")
        while channel.steps:
            channel.steps[0].end()
        self._mask(channel, set(channel.group.active()) - live)
        if joining:
            self._activate(channel, joining)
        channel.version = version

    def _activate(self, channel: Channel, ranks: set[int]) -> None:
        if channel.on_gpu:
            streams.synchronize()
        present = ranks & set(self._mesh.peers())  # the others have died or left
        first_step = channel is not self._barriers and not present <= channel.met
        try:
            # All are connected, so the mesh would wait for a connection only in vain, to one that has just died.
            with self._timeouts(min(self._timeout, _REDIAL_SECONDS), START_SECONDS if first_step else self._timeout):
                channel.group.activate(present)
        except epmesh.PartialError as error:
            self.tolerate(error)
        if present != ranks and not self.shrink:
            raise epmesh.Error(f"epmesh: ranks {sorted(ranks - present)} have died or destroyed their buffers")
        channel.named, channel.met = channel.named | ranks, channel.met | present

    def barrier(self) -> None:
        streams.synchronize()
        self._align(self._barriers)
        try:
            self._barriers.group.barrier()
        except epmesh.PartialError as error:
            self.tolerate(error)
        if self._barriers.failed():
            self._want(self.wanted)
        for channel in self._channels.values():
            if not channel.steps and not channel.captured:  # a replay could follow unseen
                channel.drained_until = math.inf

    def query(self, mask: Tensor) -> None:
        """Writes 1 for each rank that is masked or has failed, and 0 for the others."""
        if mask.shape != (self.ranks,) or mask.dtype != torch.int32:
            raise epmesh.BadInputError(
                f"epmesh: the mask is {mask.dtype} {list(mask.shape)} but must be torch.int32 [{self.ranks}]"
            )
        latest = self._latest
        if latest and latest.version == self._version and streams.device_of(mask).type == "cuda" and latest.on_gpu:
            latest.group.write_active(mask)  # in the stream's order, so it shows what the steps before it find
            mask.bitwise_xor_(1)
        else:
            live = self.live()
            mask.copy_(torch.tensor([rank not in live for rank in range(self.ranks)], device="cpu"))

    # ---- Groups ----

    def _open(self, shape: Shape, device: torch.device) -> Channel:
        if shape not in self._channels:
            if streams.capturing():
                raise epmesh.OutOfOrderError(f"epmesh: {shape} is new: take one such step before capturing a graph")
            self._channels[shape] = Channel(self._mesh, " ".join(map(str, shape)), shape, device)
            self._shapes = sorted({*self._shapes, shape})
        return self._channels[shape]

    def channel(self, shape: Shape, like: Tensor) -> Channel:
        """Returns a group that is ready for a step of this shape: the smallest that has room for its tokens."""
        if (channel := self._channels.get(shape)) is None:
            shape = next((known for known in self._shapes if known[:-1] == shape[:-1] and known >= shape), shape)
            channel = self._open(shape, streams.device_of(like))
        self._latest = channel
        if channel.version != self._version:
            self._align(channel)
        channel.drained_until = 0.0
        if channel.on_gpu and streams.capturing():
            channel.captured = True
        return channel

    def check(self, channel: Channel, shrink: bool) -> None:
        """Reports what has gone wrong on a GPU, where the calls of a step cannot."""
        if not channel.on_gpu:
            return
        if not streams.capturing():
            try:
                channel.group.check()
            except epmesh.PartialError as error:
                if not shrink or "mismatch" in error.causes:
                    raise
        elif not shrink:  # a replay calls nothing here, so the graph itself must stop once a rank is lost
            active = torch.empty(self.ranks, dtype=torch.int32, device=channel.group.device)
            channel.group.write_active(active)
            torch._assert_async(active.all(), "epmesh: a rank has failed, and tokens have lost their experts")
