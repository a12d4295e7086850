"""One dispatch and its combine, in the group's own memory."""

from __future__ import annotations

import ctypes
import struct
import warnings
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _abi
from ._device import TENSOR_BYTES
from ._errors import BadInputError, ClosedError, OutOfOrderError, PartialError
from ._library import Handle, Resource, failed, failure, lib, wait
from ._state import State

if TYPE_CHECKING:
    from ._routes import Routes

_pack_batch, _pack_result = _abi.packer(_abi.Batch), _abi.packer(_abi.Result)
_NEW_STEP = bytes(_abi.sized(_abi.Step))
_StepBytes = ctypes.c_char * len(_NEW_STEP)
_NEW_ROUTES = bytes(_abi.sized(_abi.Routes))
_HANDLE = struct.Struct(f"{_abi.Step.handle.offset}xQ").unpack_from
_LEFT_OUT = bytes(TENSOR_BYTES)
_READ_ONLY = frozenset({"counts", "offsets", "sources"})  # the library reads these again
_PLACES = {
    name: slice(getattr(_abi.Step, name).offset, getattr(_abi.Step, name).offset + TENSOR_BYTES)
    for name, kind, *_ in _abi.Step._fields_
    if kind is _abi.Tensor
}


class Step(Resource, ABC):
    """One dispatch and its combine. It ends in `combine`, `abandon` or `discard`.

    The tensors are the group's own memory, which later steps use again: they hold this step's rows from `receive`
    until it ends. A step that is differentiable, or in compiled code, has tensors of its own instead. `counts`, `offsets`
    and `sources` are read-only.

    On a CPU they have the rows and experts that the step uses. On a GPU, in compiled code and before `receive`, they
    have as many as any step could, and the spare counts are 0. In the batched layout, [rows] stands for
    [local experts, slab rows].
    """

    __slots__ = ()

    @abstractmethod
    def _tensor(self, name: str) -> Any: ...

    @property
    def input(self) -> Tensor:
        """[rows, width]: what this rank's experts have received, sorted by expert, source rank and token."""
        tensor: Tensor = self._tensor("input")
        return tensor

    @property
    def scales(self) -> Tensor | None:
        """[rows, scales]: the scales of `input`, or None with the plain wire."""
        tensor: Tensor | None = self._tensor("scales")
        return tensor

    @property
    @abstractmethod
    def output(self) -> Tensor:
        """[rows, hidden]: where the experts write, row for row like `input`, until the combine is sent."""

    @property
    def counts(self) -> Tensor:
        """int32 [local experts]: the tokens of each."""
        tensor: Tensor = self._tensor("counts")
        return tensor

    @property
    def offsets(self) -> Tensor:
        """int32 [local experts + 1]: the first row of each, then the end. In the per-token layout, each source's."""
        tensor: Tensor = self._tensor("offsets")
        return tensor

    @property
    def sources(self) -> Tensor:
        """int32 [rows, 2]: the source rank and the token's position there, or -1 for padding."""
        tensor: Tensor = self._tensor("sources")
        return tensor

    @property
    def topk_ids(self) -> Tensor | None:
        """int32 [rows, top_k], in the per-token layout: the local expert of each slot that is here, or -1."""
        tensor: Tensor | None = self._tensor("experts")
        return tensor

    @property
    def topk_weights(self) -> Tensor | None:
        """float32 [rows, top_k], in the per-token layout: the weights of those slots, or 0."""
        tensor: Tensor | None = self._tensor("weights")
        return tensor

    @property
    @abstractmethod
    def routes(self) -> Routes:
        """The routes of a step that was dispatched with `keep_routes`, once it has its rows. They outlast it."""

    @abstractmethod
    def receive(self) -> None:
        """Waits for every active rank's dispatch. It is the second half of Group.dispatch, and may be interrupted."""

    @abstractmethod
    def send_combine(self, outputs: Tensor | None = None) -> None:
        """Sends the outputs, and waits for nobody. `combine` then does only the other half."""

    @abstractmethod
    def combine(
        self,
        outputs: Tensor | None = None,
        *,
        topk_weights: Tensor | None = None,
        addend: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns each of this rank's tokens' weighted sum, [tokens, hidden], and ends the step.

        If a peer has failed it still ends the step, and raises a PartialError that has the result. On a GPU,
        Group.check raises that. If the call is refused or interrupted, it may be made again.

        Args:
            outputs: the experts' outputs, if they are not in `output`, whose type and shape they have.
            topk_weights: float32 [tokens, top_k], in place of the dispatch's. It needs the exact combine.
            addend: the last term of each sum before rounding, such as a shared expert's output. It may be `out`.
            out: where to write the result. Rows beyond `valid_tokens` are not written, or 0 if differentiable.
        """

    @abstractmethod
    def abandon(self) -> None:
        """Ends the step without a result. Unless the outputs have been sent, peers lose their slots on this rank."""

    @abstractmethod
    def discard(self) -> None:
        """Ends a step that was dispatched in a capture whose graph will never be replayed. Peers never hear of it."""


class EagerStep(Step):
    """A step whose calls go straight to the library. Each takes the current stream."""

    __slots__ = (
        "_described", "_handle", "_has_valid_tokens", "_in_use", "_index", "_kept", "_memory", "_output", "_read_only",
        "_received", "_state", "_stream", "_tokens", "_weights",
    )  # fmt: skip

    def __init__(
        self,
        state: State,
        receive: bool,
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
    ) -> None:
        describe = state.device.describe
        copies: list[Tensor] = []
        described_x = describe("x", x, copies)
        self._state, self._tokens, self._received = state, 0 if x is None else x.shape[0], receive
        self._output: Tensor | None = None
        self._memory = state.routes_memory(self._tokens) if keep else None
        self._kept: tuple[_abi.Routes, Handle, torch.Size] | None = None  # the routes, their owner and input's shape
        self._index: tuple[Tensor, Tensor, list[int]] | None = None  # their counts, offsets and rows
        self._weights, self._has_valid_tokens = weights, valid_tokens is not None
        self._read_only: list[tuple[str, Tensor, int]] = []  # those given out, with their versions
        self._in_use: object = None  # the caller's tensors that the library may still read
        self._stream = state.device.stream()
        batch = _pack_batch(
            described_x,
            describe("topk_ids", ids, copies),
            describe("topk_weights", weights, copies),
            self._stream,
            tag,
            placement % 2**64,
            b"" if scales is None else describe("scales", scales, copies),
            b"" if valid_tokens is None else describe("valid_tokens", valid_tokens, copies),
            describe("memory", self._memory) if keep else b"",
            state.shape.format_of(wire, scale_layout, x, scales).packed() if wire or scale_layout else b"",
            slab_rows,
            weights is None and self._tokens > 0,
        )
        self._described: Any = _StepBytes.from_buffer_copy(_NEW_STEP)
        if receive:
            status = lib.dispatch(state.handle.value, batch, wait(), self._described)
        else:
            status = lib.send_dispatch(state.handle.value, batch, self._described)
        self._handle: int = _HANDLE(self._described)[0]
        if self._handle:
            state.open_steps.add(self._handle)
        if failed(status):
            error = failure()
            if self._handle:  # it has been sent, but the caller gets no step to go on with
                state.close()
            raise error
        if keep and receive:
            self._keep_routes()

    def _tensor(self, name: str) -> Any:
        if self._described is None:
            raise OutOfOrderError(f"epmesh: the step has ended, and its {name} with it")
        described = self._described[_PLACES[name]]
        known = self._state.views.get(described)
        # A caller's write may have resized the tensor, or given it a history.
        if known is not None and not known[0].requires_grad and known[0].shape == known[1]:
            tensor: Any = known[0]
        else:
            tensor = self._state.new_view(described) if described != _LEFT_OUT else None
        if name in _READ_ONLY:
            self._read_only.append((name, tensor, tensor._version))
        return tensor

    def _current_stream(self) -> int:
        device = self._state.device
        stream = device.stream()
        if stream != self._stream and self._memory is not None:
            device.record_stream(self._memory)
        return stream

    @property
    def output(self) -> Tensor:
        if self._output is None:
            self._output = self._tensor("output")
        return self._output

    @property
    def _ticket(self) -> int:
        """The handle as an int64, which a tensor can hold."""
        return self._handle - 2**63

    def _check(self, status: int, result: Tensor | None = None) -> None:
        if not failed(status):
            return
        error = failure(result)
        if isinstance(error, PartialError):
            self._end()
        elif isinstance(error, OutOfOrderError) and self._state.hold is None:  # closing has ended the step
            error = ClosedError("epmesh: the group has been closed")
        raise error

    def _keep_routes(self) -> None:
        if self._memory is not None:
            routes = _abi.Routes.from_buffer_copy(_NEW_ROUTES)
            self._check(lib.step_routes(self._handle, ctypes.byref(routes)))
            self._kept = routes, Handle(routes.handle), self.input.shape

    def _register_routes(self) -> tuple[Tensor, Tensor, list[int]]:
        """Makes the routes known by their memory. That costs as much as a step, so it waits until they are needed."""
        if self._kept is None or self._memory is None:
            raise OutOfOrderError("epmesh: a step has routes only if it has keep_routes=True, and has been received")
        if self._index is None:
            routes, owner, shape = self._kept
            index = self._state.keep_routes(self._memory, routes, self._stream, self._has_valid_tokens, owner)
            self._index = (*index, list(shape[:-1]))
        return self._index

    @property
    def routes(self) -> Routes:
        from ._routes import Routes  # whose operators need this module

        weights = None if self._weights is None else self._weights.detach()
        return Routes(self._state, self._memory, self._tokens, weights, *self._register_routes())

    def receive(self) -> None:
        described = _StepBytes.from_buffer_copy(_NEW_STEP)
        self._check(lib.receive(self._handle, self._current_stream(), wait(), described))
        self._described, self._output, self._received = described, None, True
        self._keep_routes()

    def _bound(self, outputs: Tensor | None, copies: list[Tensor]) -> bytes:
        """Describes the caller's outputs, unless they are the step's own."""
        for name, tensor, version in self._read_only:
            if tensor._version != version:
                raise BadInputError(f"epmesh: the step's {name} has been changed in place: abandon it, and use a clone")
        own = self._output
        written = own if outputs is None else outputs
        if written is not None and getattr(written, "requires_grad", False) and torch.is_grad_enabled():
            warnings.warn(
                "epmesh: the outputs require a gradient, but none flows through this step: "
                "dispatch with differentiable=True, or use torch.no_grad()",
                stacklevel=3,
            )
        if outputs is None or outputs is own:
            return b""
        return self._state.device.describe("outputs", outputs, copies)

    def send_combine(self, outputs: Tensor | None = None) -> None:
        copies: list[Tensor] = []
        result = _pack_result(b"", self._current_stream(), self._bound(outputs, copies), b"", b"")
        self._check(lib.send_combine(self._handle, result))

    def combine(
        self,
        outputs: Tensor | None = None,
        *,
        topk_weights: Tensor | None = None,
        addend: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        state, device = self._state, self._state.device
        copies: list[Tensor] = []
        if out is None:
            out = device.empty((self._tokens, state.shape.hidden), state.shape.dtype)
        elif getattr(out, "requires_grad", False) and torch.is_grad_enabled():
            raise BadInputError("epmesh: out requires a gradient, which a write from outside autograd would spoil")
        result = _pack_result(
            device.describe("out", out),
            self._current_stream(),
            self._bound(outputs, copies),
            b"" if topk_weights is None else device.describe("topk_weights", topk_weights, copies),
            b"" if addend is None else device.describe("addend", addend, copies),
        )
        # If this call is interrupted, the next still reads its outputs.
        self._in_use = self._in_use, outputs, copies
        self._check(lib.combine(self._handle, result, wait()), out)
        self._end()
        return out

    def abandon(self) -> None:
        self._check(lib.abandon(self._handle, self._current_stream(), wait()))
        self._end()

    def discard(self) -> None:
        self._check(lib.discard(self._handle))
        self._end()

    def _end(self) -> None:
        self._described = self._output = self._in_use = None
        self._state.open_steps.discard(self._handle)
        if self._state.traced_steps:
            self._state.traced_steps.pop(self._ticket, None)
