"""Low-latency mode: a dispatch and its combine are one step in the batched layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import epmesh
import torch
from torch import Tensor

from . import streams
from .runtime import Channel, Runtime, Shape, dtype_name
from .streams import EventOverlap

Hook = Callable[[], None]
Dispatched = tuple[Any, Tensor, "Handle", EventOverlap, Hook | None]
Combined = tuple[Tensor, EventOverlap, Hook | None]

_IN_FLIGHT = 2
_zero_where_at_most = torch.ops.aten.threshold_backward.default


class Handle:
    """One dispatch. It reads like a tuple: the source tokens, the ranges of rows, and then the sizes.

    The first is int32 [local experts, rows]. The second is int64 [local experts, ranks], with each source's first row
    in the high word and its count in the low. Engines read neither, so they are worked out only when they are asked
    for, from memory that lasts as long as the received rows do.

    Callers may dispatch and never combine, or combine twice. So the step keeps its routes, and a combine that comes
    after the step has ended goes along those.
    """

    def __init__(
        self,
        runtime: Runtime,
        channel: Channel,
        step: epmesh.Step,
        slots: torch.Size,
        ranks: int,
        sizes: tuple[int, ...],
        stats: Tensor | None,
    ) -> None:
        self._runtime, self._channel, self._step, self._stats = runtime, channel, step, stats
        self._slots, self._ranks, self._sizes = slots, ranks, sizes
        self._sources, self._counts = step.sources, step.counts
        self._received = self._ended = False
        self._staged: Tensor | None = None
        self._sent: tuple[Tensor, Tensor] | None = None  # the weights and the result of a combine that has been sent
        channel.steps.append(self)

    def __len__(self) -> int:
        return 2 + len(self._sizes)

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, slice):
            return tuple(self)[at]
        at = range(len(self))[at]
        return self._sizes[at - 2] if at >= 2 else self._ranges() if at else self._sources[..., 1]

    def _ranges(self) -> Tensor:
        source = self._sources[..., 0].long()
        used = torch.arange(source.shape[1], device=source.device) < self._counts[:, None]
        counts = source.new_zeros(len(source), self._ranks).scatter_add_(1, source * used, used.long())
        return (counts.cumsum(1) - counts) << 32 | counts

    def receive(self) -> None:
        """The dispatch's hook. Like the combine's, it does nothing if it has run."""
        if not self._received:
            self._step.receive()
            self._note_rows()

    def _note_rows(self) -> None:
        self._received = True
        if self._stats is not None:
            self._stats.add_(self._counts)

    def end(self) -> None:
        """Ends the step at any stage. It is the combine's hook."""
        if self._ended:
            return
        if self._sent is not None:
            self._finish(None, *self._sent)
        else:  # abandoning the step would count as a failure on the peers
            self.receive()
            self._finish(None, self._counts.new_zeros(self._slots, dtype=torch.float32), None)

    def _finish(self, outputs: Tensor | None, weights: Tensor, out: Tensor | None) -> None:
        try:
            self._step.combine(outputs, topk_weights=weights, out=out)
        except epmesh.PartialError as error:
            self._forget_step()
            self._runtime.tolerate(error)
        except epmesh.BadInputError:
            self._sent = None
            raise
        else:
            self._forget_step()
        self._runtime.check(self._channel, self._runtime.shrink)

    def _forget_step(self) -> None:
        self._channel.steps.remove(self)
        self._ended, self._sent, self._staged = True, None, None

    def combine_buffer(self) -> Tensor:
        if not self._ended and self._sent is None:
            self._staged = self._step.output
        else:
            self._staged = self._empty(*self._sources.shape[:2])
        return self._staged

    def _empty(self, *rows: int) -> Tensor:
        shape = self._channel.shape
        return self._counts.new_empty((*rows, shape.hidden), dtype=getattr(torch, shape.dtype))

    def combine(self, x: Tensor | None, ids: Tensor, weights: Tensor, out: Tensor | None, wait: bool) -> Tensor:
        """Sends x, or else the combine buffer, and returns the result. Without `wait`, that is there after `end`."""
        outputs, steps = self._staged if x is None else x, self._channel.steps
        if outputs is None:
            raise epmesh.OutOfOrderError(
                "epmesh: zero_copy is set: take the handle's combine buffer before each combine"
            )
        if ids.shape != self._slots or weights.shape != self._slots or weights.dtype != torch.float32:
            raise epmesh.BadInputError(
                f"epmesh: topk_idx is {list(ids.shape)} and topk_weights {weights.dtype} {list(weights.shape)}, "
                f"but both must be {list(self._slots)}, as in the dispatch, and the weights torch.float32"
            )
        weights = used_weights(ids, weights)
        if out is None:
            out = self._empty(self._slots[0])
        self.receive()
        if self._sent is not None:
            self.end()
        if self._ended:
            return out.copy_(self._combine_along_routes(outputs, weights))

        if steps[0] is not self and steps[0]._sent is None:  # it has been passed over, and would stay for good
            steps[0].end()
        if wait:
            self._finish(outputs, weights, out)
        else:
            self._step.send_combine(outputs)
            self._sent = weights, out
        return out

    def _combine_along_routes(self, outputs: Tensor, weights: Tensor) -> Tensor:
        if outputs is not self._staged:  # they may be the received rows, and routes take no memory of the group's
            outputs = outputs.clone()
        _make_room(self._channel)
        try:
            result = self._step.routes.combine(outputs, topk_weights=weights)
        except epmesh.PartialError as error:
            self._runtime.tolerate(error)
            result = error.result
        self._runtime.check(self._channel, self._runtime.shrink)
        return result


def used_weights(ids: Tensor, weights: Tensor) -> Tensor:
    """Returns the weights, with 0 for the slots that are empty now. On a GPU it is one kernel; masked_fill is three."""
    used: Tensor = _zero_where_at_most(weights, ids, -1)
    return used


def _make_room(channel: Channel) -> None:
    if len(channel.steps) == _IN_FLIGHT:
        channel.steps[0].end()


def refuse(**options: object) -> None:
    """Raises for the first of the options that is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"epmesh: {name} is not supported: leave it out")


def check_batch(x: Tensor, ids: Tensor) -> None:
    if x.dim() != 2 or ids.dim() != 2 or x.shape[0] != ids.shape[0]:
        raise epmesh.BadInputError(
            f"epmesh: x is {list(x.shape)} and topk_idx {list(ids.shape)}, "
            "but they must be [tokens, hidden] and [tokens, top_k]"
        )


def dispatch(
    runtime: Runtime,
    x: Tensor,
    ids: Tensor,
    *,
    tokens: int,
    ranks: int,
    local_experts: int,
    sizes: tuple[int, ...],
    stats: Tensor | None,
    fp8: bool,
    round_scale: bool,
    ue8m0: bool,
    async_finish: bool,
    return_hook: bool,
) -> Dispatched:
    """Dispatches into slabs with room for `tokens` from each of `ranks`. The handle ends with `sizes`."""
    check_batch(x, ids)
    if x.shape[0] > tokens:
        raise epmesh.BadInputError(
            f"epmesh: x has {len(x)} tokens but num_max_dispatch_tokens_per_rank is {tokens}: split it, or give more"
        )
    if fp8 and ue8m0 and not round_scale:
        raise epmesh.BadInputError("epmesh: use_ue8m0 needs scales that are powers of two: set round_scale")
    if stats is not None and stats.shape != (local_experts,):
        raise epmesh.BadInputError(
            f"epmesh: cumulative_local_expert_recv_stats is {list(stats.shape)} but must be [{local_experts}]"
        )
    shape = Shape("batched", dtype_name(x), x.shape[1], ids.shape[1], runtime.ranks * local_experts, tokens)
    channel = runtime.channel(shape, x)
    _make_room(channel)
    step = (channel.group.send_dispatch if return_hook else channel.group.dispatch)(
        x,
        ids,
        wire=None if not fp8 else "fp8-pow2" if round_scale else "fp8",
        scale_layout=None if not fp8 else "ue8m0" if ue8m0 else "column-major",
        slab_rows=ranks * tokens,
        keep_routes=True,
        differentiable=False,
    )
    handle = Handle(runtime, channel, step, ids.shape, ranks, sizes, stats)
    rows = (step.input, step.scales) if fp8 else step.input
    if return_hook:
        return rows, handle._counts, handle, EventOverlap(), handle.receive
    handle._note_rows()
    return rows, handle._counts, handle, streams.finished(async_finish), None


def _checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise epmesh.BadInputError(f"epmesh: handle is a {type(handle).__name__}: give a low-latency dispatch's own")
    return handle


def combine_buffer(handle: object) -> Tensor:
    return _checked(handle).combine_buffer()


def combine(
    x: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    handle: object,
    out: Tensor | None,
    async_finish: bool,
    return_hook: bool,
) -> Combined:
    """Combines x, or if that is None, the handle's combine buffer."""
    own = _checked(handle)
    if torch.is_grad_enabled():  # entering no_grad costs too much to do it in vain
        with torch.no_grad():
            return combine(x, ids, weights, own, out, async_finish, return_hook)
    result = own.combine(
        x, ids, weights, out.detach() if out is not None and out.requires_grad else out, not return_hook
    )
    result = result if out is None else out
    return (result, EventOverlap(), own.end) if return_hook else (result, streams.finished(async_finish), None)
