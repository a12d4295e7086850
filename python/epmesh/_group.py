"""A set of ranks that take steps together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from ctypes import byref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from . import _abi, _device, _routes
from ._errors import BadInputError, choose
from ._library import Handle, block, check, lib, opened, ranks_from, wait
from ._mesh import Closing, Mesh, ranks_of
from ._placement import Placement, handle_of
from ._routes import Routes, needs_gradient
from ._state import Format, ScaleLayout, Shape, State, Wire, wire_name
from ._step import EagerStep, Step
from ._traced import TracedStep

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    tag: int
    placement: Placement | None
    scales: Tensor | None
    valid_tokens: Tensor | None
    wire: Wire | None
    scale_layout: ScaleLayout | None
    slab_rows: int
    keep_routes: bool
    differentiable: bool | None


@dataclass(frozen=True)
class Agreement:
    """What the survivors of a failure have settled: who is left, and how many of this rank's latest steps to repeat."""

    ranks: list[int]
    repeat: int


@dataclass(frozen=True)
class PeerStats:
    """The counters for one peer. `way` is how rows get to it, for `reason`. A slow one is most waited for."""

    active: bool
    way: str
    reason: str
    waited_seconds: float
    failures: int
    channel_bytes: list[int]


@dataclass(frozen=True)
class Stats:
    """One rank's counters. `expert_rows` has what each expert has received here, and `peers` is by rank."""

    steps: int
    registered_bytes: int
    expert_rows: list[int]
    peers: dict[int, PeerStats]


class Group(Closing):
    """One rank's part in a set of ranks that take steps together. One group serves all layers.

    Every active rank takes every step, with no tokens if it has none, and all make their calls in one order. The
    constructor returns when all members have called it. All arguments but `device`, `threads`, `multiprocessors`,
    `prefer_local`, `ways` and `members` must be the same on every rank.

    On a GPU the calls of a step only enqueue kernels on the current stream, so torch.cuda.graph can capture them, and
    `check` raises what goes wrong later.

    Args:
        peers: a Mesh, or a process group, by default the default one, through which the group connects its own.
        experts: in a layer, up to 32,767. They start out in consecutive blocks.
        top_k: the slots of a token, up to 64.
        hidden: the values in a token, up to 65,536.
        max_tokens: in one rank's batch, up to 65,536. `route` takes longer batches, in chunks of this many.
        device: where tensors live and kernels run: "cpu", "cuda" or "cuda:N".
        dtype: of tokens, outputs and results: bfloat16 or float16.
        wire: how tokens travel and reach the experts: "plain" (or "bf16"), as they are; "fp8", with a float32 scale
            for each 128 channels; "fp8-pow2", with those rounded up to powers of two; or "opaque", as bytes.
        scale_layout: how received scales lie in memory. "ue8m0" is column-major exponents, four to an int32.
        row_bytes: of one token, with the opaque wire.
        scale_bytes: of its scales.
        layout: of received rows: expert after expert; a slab for each expert; or one row for each token, whose
            weights the caller applies.
        alignment: the multiple of rows at which each expert starts, in the contiguous layout.
        combine: "exact", whose bits depend on neither the ranks nor the placement, or "local", which sums on the
            experts' ranks first and sends fewer bytes. The default is "exact", but the per-token layout is "local".
        combine_wire: how outputs come back.
        max_local_experts: the most that a placement may give one rank. Set it to make room for replicas.
        in_flight: how many steps may be open at once: 1 or 2.
        stream_only: the group takes only `route` and the calls along routes, and needs less memory.
        prefer_local: a token goes to this rank's own replica of an expert, if it has one.
        quorum: the fewest ranks that may go on after `agree`.
        members: the ranks that the group starts with. The default is those that the mesh did.
        spread_over_all: the experts start out over all of the mesh's `max_ranks`, and not only over the members.
        name: tells apart groups that share a mesh.
        ways: if set, the only ways by which rows may get to a peer, as PeerStats names them.
        threads: the most that share a large step on a CPU, with the caller's.
        multiprocessors: the most that one of our kernels occupies on a GPU, or 0 for all.

    Attributes:
        mesh: the connections that it uses.
        rank: this rank's number.
        device: where its tensors live.
        placement: that of the batches that name none.
    """

    def __init__(
        self,
        peers: Mesh | dist.ProcessGroup | None = None,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.bfloat16,
        wire: Wire = "plain",
        scale_layout: ScaleLayout = "row-major",
        row_bytes: int = 0,
        scale_bytes: int = 0,
        layout: Literal["contiguous", "batched", "per-token"] = "contiguous",
        alignment: int = 1,
        combine: Literal["exact", "local"] | None = None,
        combine_wire: Literal["plain", "bf16", "fp8"] = "plain",
        max_local_experts: int = 0,
        in_flight: int = 2,
        stream_only: bool = False,
        prefer_local: bool = False,
        quorum: int = 0,
        members: Iterable[int] | None = None,
        spread_over_all: bool = False,
        name: str = "",
        ways: Iterable[str] = (),
        threads: int = 1,
        multiprocessors: int = 0,
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise BadInputError(f"epmesh: dtype is {dtype} but must be torch.bfloat16 or torch.float16")
        where, form = _device.find(device), Format(wire_name(wire, dtype), scale_layout, row_bytes, scale_bytes)
        config = _abi.sized(
            _abi.GroupConfig,
            experts=experts,
            top_k=top_k,
            hidden=hidden,
            max_tokens=max_tokens,
            dtype=_device.DTYPES[dtype],
            format=_abi.Format.from_buffer_copy(form.packed()),
            layout=choose("layout", layout, _abi.LAYOUTS),
            alignment=alignment,
            combine=choose("combine", combine or ("local" if layout == "per-token" else "exact"), _abi.COMBINES),
            combine_wire=choose("combine_wire", wire_name(combine_wire, dtype), _abi.WIRES),
            max_local_experts=max_local_experts,
            in_flight=in_flight,
            stream_only=stream_only,
            prefer_local=prefer_local,
            quorum=quorum,
            spread_over_all=spread_over_all,
            name=name.encode(),
            ways=(ways if isinstance(ways, str) else ",".join(ways)).encode(),
        )
        if hasattr(peers, "compare_set"):
            raise BadInputError("epmesh: a group cannot take a store: give it epmesh.Mesh(store, rank=R, ranks=N)")
        device_handle = where.open(threads, multiprocessors)
        self.mesh = peers if isinstance(peers, Mesh) else Mesh(peers, device=device)
        self._owns_mesh = self.mesh is not peers
        try:
            starting, max_ranks = self.mesh._members if members is None else ranks_of(members), self.mesh.max_ranks
            sharing = max_ranks if spread_over_all or len(starting) == max_ranks else 1
            config.max_local_experts = config.max_local_experts or -(-config.experts // sharing)
            config.device = device_handle.value
            config.members = _abi.to_list(starting)
            self._handle = Handle(self._open(config, where), self.mesh, device_handle)
        except BaseException:
            self._close_own_mesh()
            raise
        sizes = max_ranks, config.max_local_experts, config.top_k, config.hidden, config.max_tokens
        shape = Shape(*sizes, dtype, form, layout, config.alignment or 1)
        self._state = State(self._handle, where, shape)
        self.rank, self.device, self.placement = self.mesh.rank, where.torch, self._placement_of(0)

    def _open(self, config: _abi.GroupConfig, device: _device.Device) -> int:
        return opened(lib.group_open, self.mesh._handle.value, byref(config), wait())

    def _placement_of(self, layer: int) -> Placement:
        return Placement(opened(lib.group_placement, self._handle.value, layer), self._state.device)

    def _close_own_mesh(self) -> None:
        if self._owns_mesh:
            self.mesh.close()

    def close(self) -> None:
        """Leaves the group, and ends the waits of other threads in it. Its memory is freed once no tensor views it."""
        self._state.close()
        self._close_own_mesh()

    def dispatch(
        self,
        x: Tensor | None = None,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        **options: Unpack[_Options],
    ) -> Step:
        """Sends a batch to its experts, and returns the step with this rank's rows.

        A peer's failure is no error here: the combine reports it. A batch that is refused sends nothing, so dispatch
        again. An interruption closes the group; `send_dispatch` and `Step.receive` can go on after one.

        Args:
            x: [tokens, hidden], or with the opaque wire, bytes. A rank without tokens may leave out all tensors.
            topk_ids: [tokens, top_k] of int16, int32, int64 or uint32. -1 leaves a slot empty.
            topk_weights: float32 [tokens, top_k]. With the exact combine, they may come with that instead.
            tag: from 0 to 2**63 - 1, and the same on all ranks. The layer's number is a good one.
            placement: by default the group's.
            scales: [tokens, n], which travel with x on the opaque wire.
            valid_tokens: int32 [1], how many rows are tokens. A GPU reads it, so one graph serves smaller batches.
            wire: this step's, which must be no wider than the group's.
            scale_layout: this step's.
            slab_rows: a smaller slab in the batched layout, of at least the tokens that this rank receives.
            keep_routes: gives the step `routes`. All ranks set it, or none.
            differentiable: lets gradients flow through the step. By default they do if x or topk_weights needs one.
                It must be the same on all ranks, and all must run the backward pass.
        """
        return self._start(True, x, topk_ids, topk_weights, **options)

    def send_dispatch(
        self,
        x: Tensor | None = None,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        **options: Unpack[_Options],
    ) -> Step:
        """The half of `dispatch` that waits for nobody. Step.receive is the other."""
        return self._start(False, x, topk_ids, topk_weights, **options)

    def _start(
        self,
        receive: bool,
        x: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        *,
        tag: int = 0,
        placement: Placement | None = None,
        scales: Tensor | None = None,
        valid_tokens: Tensor | None = None,
        wire: Wire | None = None,
        scale_layout: ScaleLayout | None = None,
        slab_rows: int = 0,
        keep_routes: bool = False,
        differentiable: bool | None = None,
    ) -> Step:
        table = 0 if placement is None else handle_of(placement)
        batch = x, ids, weights, scales, valid_tokens, table, tag, wire, scale_layout, slab_rows, keep_routes
        differentiable = (
            needs_gradient(x, weights) if differentiable is None else differentiable and torch.is_grad_enabled()
        )
        if not differentiable and not is_compiling():
            return EagerStep(self._state, receive, *batch)
        step = TracedStep(self._state, *batch, differentiable)
        if receive:
            try:
                step.receive()
            except BaseException:
                self._state.close()
                raise
        return step

    def route(
        self,
        topk_ids: Tensor,
        topk_weights: Tensor | None = None,
        *,
        tag: int = 0,
        placement: Placement | None = None,
        valid_tokens: Tensor | None = None,
        most_tokens: int = 0,
        rows: int = 0,
    ) -> Routes:
        """Exchanges the counts of a batch of up to 65,536 tokens, and moves no rows. It counts as a step.

        The routes keep the weights for the calls that are given none. The other arguments are as in `dispatch`, but:

        Args:
            most_tokens: the most that any rank has, the same on all. A GPU then does not wait for the counts, so the
                call can be captured, and the tensors have a bound on their rows.
            rows: the rows to give the tensors, or each slab. By default they have as many as are needed, or if that
                is not known, as many as could be.
        """
        table = 0 if placement is None else handle_of(placement)
        return _routes.route(self._state, topk_ids, topk_weights, valid_tokens, table, tag, most_tokens, rows)

    def empty_routes(self) -> Routes:
        """Returns the routes with which a rank takes part in calls along routes that were made before it joined."""
        return _routes.no_routes(self._state)

    def check(self) -> None:
        """Raises what has gone wrong in the steps that a GPU has run since the last call. Synchronise first."""
        check(lib.group_status(self._handle.value))

    def new_placement(self, table: Sequence[Sequence[int]]) -> Placement:
        """Adds a placement, given the ranks of each expert. On a GPU it allocates, so call it before serving."""
        handle = opened(lib.placement_open, self._handle.value, byref(_abi.to_table(table)))
        return Placement(handle, self._state.device)

    def active(self) -> list[int]:
        """Returns the ranks that steps now wait for, with this one."""
        return ranks_from(lib.active, self._handle.value)

    def write_active(self, out: Tensor) -> None:
        """Writes 1 for each active rank and 0 for the others to an int32 [max_ranks], in the stream's order."""
        device = self._state.device
        check(lib.write_active(self._handle.value, device.describe("out", out), device.stream()))

    def mask(self, ranks: Iterable[int]) -> None:
        """Stops waiting for ranks and sending to them, here alone and at once.

        It and the four calls below go between steps. On a GPU, synchronise the streams first.
        """
        check(lib.mask(self._handle.value, byref(_abi.to_list(ranks))))

    def activate(self, ranks: Iterable[int]) -> None:
        """Lets new, masked or restarted ranks take part. Each must name this rank in the same call, or be opening."""
        check(lib.activate(self._handle.value, byref(_abi.to_list(ranks)), wait()))

    def barrier(self) -> None:
        """Returns when every active rank has called it. Ranks that fail meanwhile are masked, with a PartialError."""
        check(lib.barrier(self._handle.value, wait()))

    def all_gather(self, value: bytes) -> dict[int, bytes]:
        """A barrier that returns the value of each active rank, of up to 1 MiB."""
        with block(_abi.Gathered) as block_:
            status = lib.all_gather(self._handle.value, byref(_abi.to_bytes(value)), wait(), byref(block_))
            ranks = _abi.from_list(block_.contents.ranks) if block_ else []
            values = {rank: _abi.from_bytes(block_.contents.values[at]) for at, rank in enumerate(ranks)}
            check(status, values)
            return values

    def agree(self) -> Agreement:
        """Settles with the other survivors who is left, and which steps to repeat. Call it after any PartialError."""
        with block(_abi.Agreement) as agreement:
            check(lib.agree(self._handle.value, wait(), byref(agreement)))
            return Agreement(_abi.from_list(agreement.contents.ranks), agreement.contents.repeat)

    def stats(self) -> Stats:
        """Returns the counters. It does not wait for steps."""
        with block(_abi.Stats) as pointer:
            check(lib.group_stats(self._handle.value, byref(pointer)))
            stats = pointer.contents
            peers = {
                peer.rank: PeerStats(
                    bool(peer.active),
                    peer.way.decode(),
                    (peer.reason or b"").decode(),
                    peer.waited_ns / 1e9,
                    peer.failures,
                    _abi.from_list(peer.channel_bytes),
                )
                for peer in (stats.peers[at].contents for at in range(stats.peer_count))
            }
            return Stats(stats.steps, stats.registered_bytes, _abi.from_list(stats.expert_rows), peers)
