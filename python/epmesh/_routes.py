"""Batches of any length, and routes that are kept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import _along, _operators
from ._device import require
from ._errors import BadInputError, PartialError
from ._library import Resource
from ._state import ScaleLayout, State, Wire, scales_by_row

T = TypeVar("T")


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def check_differentiable(wire: str, x: Tensor) -> None:
    if wire != "plain" and needs_gradient(x):
        raise BadInputError(
            f"epmesh: x requires a gradient, but none can flow through the wire {wire!r}: "
            "use wire='plain', x.detach() or torch.no_grad()"
        )


def _finished(call: Callable[..., Any], args: tuple[Any, ...], finish: Callable[[Any], T]) -> T:
    """Returns a call's result in its public form, which a PartialError's result gets too."""
    try:
        result = call(*args)
    except PartialError as error:
        error.result = finish(error.result)
        raise
    return finish(result)


class Rows(NamedTuple):
    """What Routes.dispatch brings to this rank, in new tensors. Each is like the Step's of its name.

    `topk_weights` is there whenever the slots have weights. Outside the per-token layout it is [rows, 1]: the sum of
    the weights of the slots that a row serves.
    """

    input: Tensor
    scales: Tensor | None
    sources: Tensor
    topk_ids: Tensor | None
    topk_weights: Tensor | None


class Routes(Resource):
    """Where one batch's slots went, from Group.route or Step.routes. Any number can be kept, and used again and again.

    Rows go along them through the group's buffers in chunks, with the order and the bits of a step. Each call counts
    as a step, so every active rank makes it, with the same width, `wire` and `tag`. It reports a failed peer as
    Step.combine does, and interrupting it masks all peers. Later changes of placement or membership do not change
    routes. The calls are differentiable.

    Attributes:
        rows: the rows of this rank's tensors, with padding, or in the batched layout of each slab. Where the host
            does not wait for the counts, it is a bound.
        counts: as a Step's.
        offsets: as a Step's.
    """

    def __init__(
        self,
        state: State,
        memory: Tensor | None,
        tokens: int,
        weights: Tensor | None,
        counts: Tensor,
        offsets: Tensor,
        rows: list[int],
        padded: bool = True,
    ) -> None:
        self._state, self._memory, self._tokens, self._weights = state, memory, tokens, weights
        self._rows, self._padded = rows, padded
        self._link: Tensor | None = None
        self.rows, self.counts, self.offsets = rows[-1], counts, offsets

    def dispatch(
        self,
        x: Tensor,
        *,
        scales: Tensor | None = None,
        topk_weights: Tensor | None = None,
        wire: Wire | None = None,
        scale_layout: ScaleLayout | None = None,
        tag: int = 0,
    ) -> Rows:
        """Sends each token's row to its experts. The arguments are as in Group.dispatch, but x may have any width."""
        state, x = self._state, require("x", x)
        form = state.shape.format_of(wire, scale_layout, x, scales)
        check_differentiable(form.wire, x)
        weights = self._weights if topk_weights is None else topk_weights

        def finish(tensors: _along.Five) -> Rows:
            return Rows(
                tensors[0],
                scales_by_row(tensors[1], form, self.rows) if form.has_scales() else None,
                tensors[2],
                tensors[3] if state.shape.layout == "per-token" else None,
                None if weights is None else tensors[4],
            )

        # Padding must be zero for the gradients of the experts' weights.
        zero_padding = self._padded and torch.is_grad_enabled()
        args = (
            state.key, self._memory, x, scales, weights, topk_weights is None, self._rows, form.wire,
            form.scale_layout, tag, zero_padding,
        )  # fmt: skip
        if not torch.compiler.is_compiling() and not needs_gradient(x, weights):
            return _finished(_along.dispatch, args, finish)
        rows = _finished(_operators.dispatch_along, args, finish)
        if needs_gradient(x, weights):
            self._link = rows.input if rows.topk_weights is None else rows.topk_weights
        return rows

    def combine(
        self,
        outputs: Tensor,
        *,
        topk_weights: Tensor | None = None,
        addend: Tensor | None = None,
        wire: Literal["plain", "fp8"] | None = None,
        tag: int = 0,
    ) -> Tensor:
        """Returns each token's weighted sum of `outputs`, which are row for row like a dispatch's input.

        In the per-token layout the caller has applied the weights. `wire` is by default the group's `combine_wire`,
        and the other arguments are as in Step.combine.
        """
        weighted = self._state.shape.layout != "per-token"
        weights = self._weights if topk_weights is None and weighted else topk_weights
        if weighted and weights is None and self._tokens > 0:
            raise BadInputError("epmesh: the routes have no weights: give topk_weights, or use collect")
        kept = topk_weights is None
        return self._sum(outputs, weights, kept, weighted, addend, None, wire, tag, lambda sums: sums[0])

    def collect(
        self,
        rows: Tensor,
        row_values: Tensor | None = None,
        *,
        addend: Tensor | None = None,
        wire: Literal["plain", "fp8"] | None = None,
        tag: int = 0,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns each token's sum of `rows`, in which each counts once. It is the backward pass of `dispatch`.

        All ranks or none give `row_values`, which are shaped like a dispatch's `topk_weights`. The second result is
        then float32 [tokens, top_k], with the value of each slot's row, and 0 for an empty slot.
        """

        def finish(sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor | None]:
            return sums[0], None if row_values is None else sums[1]

        return self._sum(rows, None, False, False, addend, row_values, wire, tag, finish)

    def _sum(
        self,
        outputs: Tensor,
        weights: Tensor | None,
        kept: bool,
        weighted: bool,
        addend: Tensor | None,
        values: Tensor | None,
        wire: str | None,
        tag: int,
        finish: Callable[[tuple[Tensor, Tensor]], T],
    ) -> T:
        outputs = require("outputs", outputs)
        args = self._state.key, self._memory, outputs, weights, kept, weighted, addend, values, self._tokens, wire, tag
        link = self._link
        if not torch.compiler.is_compiling() and not needs_gradient(outputs, weights, addend, values, link):
            return _finished(_along.combine, args, finish)
        if link is not None:
            self._link = None
        return _finished(_operators.combine_along, (*args, link), finish)


def route(
    state: State,
    ids: Tensor,
    weights: Tensor | None,
    valid_tokens: Tensor | None,
    placement: int,
    tag: int,
    most_tokens: int,
    rows: int,
) -> Routes:
    if rows < 0:
        raise BadInputError(f"epmesh: rows is {rows} but must be 0 or more")
    ids, shape, batched = require("topk_ids", ids), state.shape, state.shape.layout == "batched"
    bound = shape.most_rows(most_tokens or shape.max_tokens, rows) if batched or not rows else [rows]
    counted = not batched and not rows and not most_tokens
    plain_weights = None if weights is None else require("topk_weights", weights).detach()
    args = state.key, ids, plain_weights, valid_tokens, placement, tag, most_tokens, rows if batched else 0

    if torch.compiler.is_compiling():
        memory, counts, offsets = _operators.route(*args)
        lead = [_operators.count_rows(state.key, memory).shape[0]] if counted else bound
        return Routes(state, memory, ids.shape[0], weights, counts, offsets, lead)

    def finish(result: tuple[Tensor, Tensor, Tensor]) -> Routes:
        memory, counts, offsets = result
        needed = state.find_routes(memory).rows
        exact = not batched and not rows and needed >= 0
        lead = [len(counts), bound[1]] if batched else [needed] if exact else bound
        return Routes(state, memory, len(ids), weights, counts, offsets, lead, not exact or shape.alignment > 1)

    return _finished(_along.route, args, finish)


def no_routes(state: State) -> Routes:
    shape = state.shape
    counts = state.device.empty([shape.max_local_experts], torch.int32).zero_()
    offsets = state.device.empty([shape.offset_count()], torch.int32).zero_()
    weights = state.device.empty([0, shape.top_k], torch.float32)
    return Routes(state, None, 0, weights, counts, offsets, [0, 0] if shape.layout == "batched" else [0])
