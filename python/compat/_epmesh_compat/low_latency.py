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


class Handle:
    """One dispatch. It reads like a tuple: the source tokens, the ranges of rows, and then the sizes.

    The first is int32 [local experts, rows]. The second is int64 [local experts, ranks], with each source's first row
    in the high word and its count in the low. Engines read neither, so they are worked out only when they are asked
    for, from memory that lasts as long as the received rows do.

    Callers may dispatch and never combine, or combine twice. So the step keeps its routes, and a combine that comes
    after the step has ended goes along those.
    """

    def __init__(
        self, runtime: Runtime, channel: Channel, step: epmesh.Step, ids: Tensor, ranks: int, sizes: tuple[int, ...]
    ) -> None:
        self._runtime, self._channel, self._ids, self._ranks, self._sizes = runtime, channel, ids, ranks, sizes
        self._step: epmesh.Step | None = step
        self._sources, self._counts = step.sources, step.counts
        self._routes: epmesh.Routes | None = None
        self._stats: Tensor | None = None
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
        if self._step is not None and self._routes is None:
            self._step.receive()
            self._routes = self._step.routes
            if self._stats is not None:
                self._stats.add_(self._counts)

    def end(self) -> None:
        """Ends the step at any stage. It is the combine's hook."""
        self.receive()
        if (step := self._step) is None:
            return
        try:
            if self._sent is None:  # abandoning the step would count as a failure on the peers
                step.combine(topk_weights=torch.zeros_like(self._ids, dtype=torch.float32))
            else:
                step.combine(topk_weights=self._sent[0], out=self._sent[1])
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
        self._step = self._sent = None

    def combine_buffer(self) -> Tensor:
        if self._step is not None and self._sent is None:
            self._staged = self._step.output
        else:
            shape = self._channel.shape
            self._staged = self._sources.new_empty(
                (*self._sources.shape[:2], shape.hidden), dtype=getattr(torch, shape.dtype)
            )
        return self._staged

    def send_combine(self, x: Tensor | None, ids: Tensor, weights: Tensor, out: Tensor | None) -> Tensor:
        """Sends x, or else the combine buffer, and returns what will hold the result once `end` has run."""
        outputs, steps = self._staged if x is None else x, self._channel.steps
        if outputs is None:
            raise epmesh.OutOfOrderError("epmesh: zero_copy is set, but the handle's combine buffer was never taken")
        if ids.shape != self._ids.shape or weights.shape != ids.shape:
            raise epmesh.BadInputError(
                f"epmesh: topk_idx is {list(ids.shape)} and topk_weights {list(weights.shape)}, "
                f"but both must be {list(self._ids.shape)}, as in the dispatch"
            )
        # The caller may have emptied slots since, even in place. A graph that reuses the tensor is spared the kernels.
        if ids is not self._ids or not streams.capturing():
            weights = weights.masked_fill(ids < 0, 0)
        if out is None:
            out = outputs.new_empty((len(ids), self._channel.shape.hidden))
        self.receive()
        if self._sent is not None:
            self.end()

        if self._step is not None:
            if steps[0] is not self and steps[0]._sent is None:  # it has been passed over, and would stay for good
                steps[0].end()
            self._step.send_combine(outputs)
            self._sent = weights, out
            return out

        assert self._routes is not None
        _make_room(self._channel)
        try:
            result = self._routes.combine(outputs, topk_weights=weights)
        except epmesh.PartialError as error:
            self._runtime.tolerate(error)
            result = error.result
        self._runtime.check(self._channel, self._runtime.shrink)
        return out.copy_(result)


def _make_room(channel: Channel) -> None:
    if len(channel.steps) == _IN_FLIGHT:
        channel.steps[0].end()


def refuse(**options: object) -> None:
    """Raises for the first of the options that is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"epmesh: {name} is not supported: leave it out")


def check_batch(x: Tensor, ids: Tensor) -> None:
    if x.dim() != 2 or ids.dim() != 2 or len(x) != len(ids):
        raise epmesh.BadInputError(
            f"epmesh: x is {list(x.shape)} and topk_idx {list(ids.shape)}, "
            "but they must be [tokens, hidden] and [tokens, top_k]"
        )


def _conclude(hook: Hook, async_finish: bool, return_hook: bool) -> tuple[EventOverlap, Hook | None]:
    if return_hook:
        return EventOverlap(), hook
    hook()
    return streams.finished(async_finish), None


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
    if len(x) > tokens:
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
    step = channel.group.send_dispatch(
        x,
        ids,
        wire=None if not fp8 else "fp8-pow2" if round_scale else "fp8",
        scale_layout=None if not fp8 else "ue8m0" if ue8m0 else "column-major",
        slab_rows=ranks * tokens,
        keep_routes=True,
        differentiable=False,
    )
    handle = Handle(runtime, channel, step, ids, ranks, sizes)
    handle._stats = stats
    rows = (step.input, step.scales) if fp8 else step.input
    return rows, handle._counts, handle, *_conclude(handle.receive, async_finish, return_hook)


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
    with torch.no_grad():
        result = own.send_combine(x, ids, weights, None if out is None else out.detach())
        return result if out is None else out, *_conclude(own.end, async_finish, return_hook)
