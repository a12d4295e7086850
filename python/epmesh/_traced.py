"""A step that is made of custom operators, for torch.compile and autograd. To its peers it is like any other."""

from typing import Any

import torch
from torch import Tensor

from . import _operators
from ._device import require
from ._errors import BadInputError, OutOfOrderError, PartialError
from ._routes import Routes, check_differentiable
from ._state import State, scales_by_row
from ._step import Step


def _detached(name: str, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else require(name, tensor).detach()


class TracedStep(Step):
    """Its tensors are copies, since the compiler and autograd may keep them for longer than the step lasts."""

    def __init__(
        self,
        state: State,
        x: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        scales: Tensor | None,
        valid_tokens: Tensor | None,
        placement: int,
        tag: int,
        wire: str | None,
        scale_layout: str | None,
        slab_rows: int,
        keep: bool,
        differentiable: bool,
    ) -> None:
        if x is None:
            raise BadInputError("epmesh: a step that is compiled or differentiable needs tensors: give them 0 rows")
        x = require("x", x)
        form = state.shape.format_of(wire, scale_layout, x, scales)
        if differentiable:
            check_differentiable(form.wire, x)
        else:
            x, weights = x.detach(), _detached("topk_weights", weights)
        self._state, self._form, self._tag, self._slab_rows = state, form, tag, slab_rows
        self._x, self._scales, self._weights = x, _detached("scales", scales), weights
        self._keep, self._differentiable = keep or differentiable, differentiable
        self._tensors: dict[str, Any] = {}
        self._output: Tensor | None = None
        self._ticket: Tensor = _operators.send_dispatch(
            state.key, x.detach(), _detached("topk_ids", ids), _detached("topk_weights", weights), self._scales,
            valid_tokens, placement, tag, form.wire, form.scale_layout, slab_rows, self._keep,
        )  # fmt: skip

    def _tensor(self, name: str) -> Any:
        if not self._tensors:
            raise OutOfOrderError("epmesh: a step that is compiled or differentiable has no tensors until receive")
        return self._tensors[name]

    @property
    def output(self) -> Tensor:
        if self._output is None:
            shape = self._state.shape
            self._output = self._state.device.empty((*self.input.shape[:-1], shape.hidden), shape.dtype)
            if self._differentiable:
                self._output.zero_()
        return self._output

    @property
    def routes(self) -> Routes:
        if not self._keep:
            raise OutOfOrderError("epmesh: a step has routes only if it has keep_routes=True")
        memory, rows = self._tensor("memory"), list(self.input.shape[:-1])
        return Routes(self._state, memory, self._x.shape[0], self._weights, self.counts, self.offsets, rows)

    def receive(self) -> None:
        shape, form = self._state.shape, self._form
        per_token = shape.layout == "per-token"
        rows = shape.most_rows(shape.max_tokens, self._slab_rows) if torch.compiler.is_compiling() else None
        received, scales, sources, experts, weights, counts, offsets, memory = _operators.receive(
            self._state.key, self._ticket, self._x, self._scales, self._weights if per_token else None, rows,
            form.wire, form.scale_layout, self._tag, self._keep, self._differentiable,
        )  # fmt: skip
        self._tensors = {
            "input": received,
            "scales": scales_by_row(scales, form, received.shape[-2]) if form.has_scales() else None,
            "counts": counts,
            "offsets": offsets,
            "sources": sources,
            "experts": experts if per_token else None,
            "weights": weights if per_token else None,
            "memory": memory,
            "link": weights,
        }

    def _outputs(self, given: Tensor | None) -> Tensor:
        if given is None:
            return self.output
        shape = [*self.input.shape[:-1], self._state.shape.hidden]
        if not torch.compiler.is_compiling() and list(require("outputs", given).shape) != shape:
            raise BadInputError(f"epmesh: outputs is {list(given.shape)} but the step's is {shape}")
        return given

    def send_combine(self, outputs: Tensor | None = None) -> None:
        outputs = self._outputs(outputs)
        self._ticket = _operators.send_combine(self._state.key, self._ticket, outputs.detach())
        self._output = outputs

    def combine(
        self,
        outputs: Tensor | None = None,
        *,
        topk_weights: Tensor | None = None,
        addend: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        outputs, link, shape = self._outputs(outputs), self._tensor("link"), self._state.shape
        wanted = shape.dtype, [self._x.shape[0], shape.hidden]
        if out is not None and (require("out", out).dtype, list(out.shape)) != wanted:
            raise BadInputError(f"epmesh: out is {out.dtype} {list(out.shape)} but must be {wanted[0]} {wanted[1]}")
        weights = self._weights if topk_weights is None and shape.layout != "per-token" else topk_weights
        if not self._differentiable:
            outputs, weights, addend = outputs.detach(), _detached("topk_weights", weights), _detached("addend", addend)
        elif not link.requires_grad and not torch.compiler.is_compiling():
            link = link.detach().requires_grad_()  # a rank whose experts have had no rows has a backward pass too
        try:
            y: Tensor = _operators.combine(
                self._state.key, self._ticket, outputs, weights, topk_weights is None, addend, self._x.shape[0],
                self._tensor("memory"), self._tag, link,
            )  # fmt: skip
        except PartialError as error:
            if out is not None:
                error.result = out.copy_(error.result)
            raise
        return y if out is None else out.copy_(y)

    def abandon(self) -> None:
        _operators.step_of(self._state.key, self._ticket).abandon()

    def discard(self) -> None:
        _operators.step_of(self._state.key, self._ticket).discard()
