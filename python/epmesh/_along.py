"""The library's three calls for routes, in the form of operators: they return new tensors, and change none."""

import ctypes

import torch
from torch import Tensor

from . import _abi
from ._errors import choose
from ._library import check, failed, failure, lib, wait
from ._state import State, wire_name

_pack_routing, _pack_delivery, _pack_return = (_abi.packer(kind) for kind in (_abi.Routing, _abi.Delivery, _abi.Return))

Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def route(
    key: str,
    ids: Tensor,
    weights: Tensor | None,
    valid_tokens: Tensor | None,
    placement: int,
    tag: int,
    most_tokens: int,
    slab_rows: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the routes' memory, counts and offsets."""
    state = State.of(key)
    describe, copies = state.device.describe, list[Tensor]()
    described_ids, stream = describe("topk_ids", ids, copies), state.device.stream()
    memory, routes = state.routes_memory(len(ids)), _abi.sized(_abi.Routes)
    routing = _pack_routing(
        described_ids,
        describe("topk_weights", weights, copies),
        describe("valid_tokens", valid_tokens, copies),
        stream,
        tag,
        placement % 2**64,
        describe("memory", memory),
        most_tokens,
        slab_rows,
    )
    status = lib.route(state.handle.value, routing, wait(), ctypes.byref(routes))
    result = (memory, *state.keep_routes(memory, routes, stream, valid_tokens is not None)) if routes.handle else None
    if failed(status) or result is None:
        raise failure(result)
    return result


def _slabs_in_use(state: State, experts: int, tensor: Tensor | None) -> Tensor | None:
    """Compiled code has slabs for max_local_experts, and on a CPU the library takes only those in use."""
    if tensor is not None and state.shape.layout == "batched" and tensor.dim() == 3:
        return tensor[:experts]
    return tensor


def dispatch(
    key: str,
    memory: Tensor | None,
    x: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
    kept_weights: bool,
    rows: list[int],
    wire: str,
    scale_layout: str,
    tag: int,
    zero_padding: bool,
) -> Five:
    """Returns the tensors of State.allocate. With `kept_weights`, the routes' copy of `weights` is used."""
    state = State.of(key)
    describe, copies = state.device.describe, list[Tensor]()
    described_x = describe("x", x, copies)
    form = state.shape.format_of(wire, scale_layout, x, scales)
    hidden = state.shape.hidden if form.wire == "opaque" else x.shape[-1]
    handle, experts, *_ = state.find_routes(memory)
    tensors = state.allocate(rows, form, hidden, weights is not None)
    if zero_padding:
        for tensor in tensors[0], tensors[1], tensors[4]:
            tensor.zero_()
    if len(rows) == 2 and experts < rows[0]:
        tensors[2][experts:] = -1
    delivery = _pack_delivery(
        described_x,
        describe("scales", scales, copies),
        describe("weights", None if kept_weights else weights, copies),
        state.device.stream(),
        tag,
        hidden,
        form.packed(),
        *(describe("input", _slabs_in_use(state, experts, t) if t.dim() > 1 else None) for t in tensors),
    )
    result = tensors[0], tensors[1], tensors[2], tensors[3], tensors[4]
    check(lib.dispatch_along(state.handle.value, handle, delivery, wait()), result)
    return result


def allocate_sums(state: State, outputs: Tensor, tokens: int, slots: bool) -> tuple[Tensor, Tensor]:
    return (
        state.device.empty((tokens, outputs.shape[-1]), state.shape.dtype),
        state.device.empty((tokens, state.shape.top_k) if slots else (0,), torch.float32),
    )


def combine(
    key: str,
    memory: Tensor | None,
    outputs: Tensor,
    weights: Tensor | None,
    kept_weights: bool,
    weighted: bool,
    addend: Tensor | None,
    row_values: Tensor | None,
    tokens: int,
    wire: str | None,
    tag: int,
    zero_unused: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns each token's sum, and each slot's entry of `row_values`."""
    state = State.of(key)
    describe, copies = state.device.describe, list[Tensor]()
    handle, experts, *_, has_valid_tokens = state.find_routes(memory)
    described_outputs = describe("outputs", _slabs_in_use(state, experts, outputs), copies)
    y, slots = allocate_sums(state, outputs, tokens, row_values is not None)
    if zero_unused and has_valid_tokens:  # the library writes only the valid rows
        y.zero_()
        slots.zero_()
    back = _pack_return(
        described_outputs,
        describe("y", y),
        describe("addend", addend, copies),
        describe("weights", None if kept_weights else weights, copies),
        state.device.stream(),
        tag,
        y.shape[1],
        choose("wire", wire_name(wire, state.shape.dtype), _abi.WIRES) if wire else 0,
        not weighted,
        row_values is not None,
        describe("row_values", _slabs_in_use(state, experts, row_values), copies),
        describe("slots", None if row_values is None else slots),
    )
    check(lib.combine_along(state.handle.value, handle, back, wait()), (y, slots))
    return y, slots
