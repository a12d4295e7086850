"""The custom operators that torch.compile and autograd see, with their shapes and their backward passes.

They are private, and may change. All ranks must make their calls in one order, so each is an ordered effect, which the
compiler neither moves nor drops. A step is known by its ticket, in a tensor on the CPU.

A combine takes a `link`, which is a result of its dispatch. That makes the dispatch's backward pass run on every
rank, even on one whose experts have had no rows, and so have outputs that depend on nothing.
"""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _along
from ._along import Five
from ._errors import BadInputError, ClosedError, OutOfOrderError
from ._state import State, scales_by_row
from ._step import EagerStep

library: Any = torch.library  # whose names differ between versions

# The operators keep state on the host, so the compiler must not put them in CUDA graphs of its own.
_OPTIONS: dict[str, Any] = {"mutates_args": ()}
if "tags" in inspect.signature(library.custom_op).parameters and hasattr(torch.Tag, "cudagraph_unsafe"):
    _OPTIONS["tags"] = (torch.Tag.cudagraph_unsafe,)


def _operator(name: str) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        operator = library.custom_op(f"epmesh::{name}", function, **_OPTIONS)
        if hasattr(operator, "register_effect"):
            operator.register_effect(library.EffectType.ORDERED)
        else:  # where it was before PyTorch 2.10
            effects = importlib.import_module("torch._higher_order_ops.effects")
            effects._register_effectful_op(operator._opoverload, effects._EffectType.ORDERED)
        return operator

    return define


def _index_tensors(state: State) -> tuple[Tensor, Tensor]:
    """Returns counts and offsets that are long enough for any placement."""
    empty = state.device.empty
    return empty([state.shape.max_local_experts], torch.int32), empty([state.shape.offset_count()], torch.int32)


def _copy_index(state: State, counts: Tensor, offsets: Tensor, static: bool) -> tuple[Tensor, Tensor]:
    if not static or state.device.on_gpu:
        return counts.clone(), offsets.clone()
    all_counts, all_offsets = _index_tensors(state)
    all_counts[: len(counts)], all_counts[len(counts) :] = counts, 0
    all_offsets[: len(offsets)], all_offsets[len(offsets) :] = offsets, offsets[-1]
    return all_counts, all_offsets


# ---- Routes ----


@_operator("route")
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
    memory, counts, offsets = _along.route(key, ids, weights, valid_tokens, placement, tag, most_tokens, slab_rows)
    return memory, *_copy_index(State.of(key), counts, offsets, True)


@route.register_fake  # type: ignore[untyped-decorator]
def _(key: str, ids: Tensor, *_: Any) -> tuple[Tensor, ...]:
    state = State.of(key)
    return state.routes_memory(ids.shape[0]), *_index_tensors(state)


def _count_rows(key: str, memory: Tensor) -> Tensor:
    """Returns a tensor of no elements that is as long as the routes' rows."""
    state = State.of(key)
    return state.device.empty((state.find_routes(memory).rows, 0), torch.uint8)


# It is apart from route, because Inductor cannot lower an effect whose shape depends on data.
count_rows = library.custom_op("epmesh::count_rows", _count_rows, **_OPTIONS)
count_rows.register_fake(lambda key, memory: memory.new_empty((library.get_ctx().new_dynamic_size(), 0)))

dispatch_along = _operator("dispatch_along")(_along.dispatch)


@dispatch_along.register_fake  # type: ignore[untyped-decorator]
def _(
    key: str,
    memory: Any,
    x: Tensor,
    scales: Any,
    weights: Any,
    kept: bool,
    rows: list[int],
    wire: str,
    layout: str,
    *_: Any,
) -> tuple[Tensor, ...]:
    state = State.of(key)
    form = state.shape.format_of(wire, layout, x, scales)
    return tuple(state.allocate(rows, form, x.shape[-1], weights is not None))


def _keep_for_dispatch(ctx: Any, key: str, memory: Any, x: Tensor, tag: int, wire: str, output: Any) -> None:
    # The memory is no saved tensor, because hooks may move those.
    ctx.state, ctx.memory, ctx.tokens, ctx.tag = State.of(key), memory, x.shape[0], tag
    ctx.mark_non_differentiable(output[1], *([] if wire == "plain" else [output[0]]))


def _dispatch_gradients(ctx: Any, of_rows: Tensor, of_weights: Tensor, x: bool, weights: bool) -> tuple[Any, Any]:
    """Returns the gradients of x and of the weights, of those that are needed."""
    if not x and not weights:
        return None, None
    rows = of_rows if x else _placeholder_rows(ctx.state, of_weights)
    values = of_weights if weights else None
    of_x, of_slots = combine_along(
        ctx.state.key, ctx.memory, rows, None, False, False, None, values, ctx.tokens, "plain", ctx.tag, None
    )
    return of_x if x else None, of_slots if weights else None


def _placeholder_rows(state: State, row_values: Tensor) -> Tensor:
    """Returns the narrowest outputs, for a combine that is only there to carry values to the slots."""
    return row_values.new_zeros((*row_values.shape[:-1], 1), dtype=state.shape.dtype)


def _gradients_at(ctx: Any, gradients: dict[int, Any]) -> tuple[Any, ...]:
    """Returns a gradient for each argument of an operator, which is None but at the given positions."""
    return tuple(gradients.get(at) for at in range(len(ctx.needs_input_grad)))


def _setup_dispatch_along(ctx: Any, inputs: Any, output: Any) -> None:
    key, memory, x, _, _, _, _, wire, _, tag, _ = inputs
    _keep_for_dispatch(ctx, key, memory, x, tag, wire, output)


def _dispatch_along_backward(ctx: Any, *of: Tensor) -> tuple[Any, ...]:
    of_x, of_weights = _dispatch_gradients(ctx, of[0], of[4], ctx.needs_input_grad[2], ctx.needs_input_grad[4])
    return _gradients_at(ctx, {2: of_x, 4: of_weights})


dispatch_along.register_autograd(_dispatch_along_backward, setup_context=_setup_dispatch_along)


@_operator("combine_along")
def combine_along(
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
    link: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return _along.combine(
        key, memory, outputs, weights, kept_weights, weighted, addend, row_values, tokens, wire, tag, zero_unused=True
    )


@combine_along.register_fake  # type: ignore[untyped-decorator]
def _(key: str, memory: Any, outputs: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, row_values, tokens, _wire, _tag, _link = args
    return _along.allocate_sums(State.of(key), outputs, tokens, row_values is not None)


def _keep_for_combine(ctx: Any, key: str, memory: Any, outputs: Tensor, weights: Any, kept: bool, tag: int) -> None:
    ctx.state, ctx.memory, ctx.rows, ctx.kept, ctx.tag = State.of(key), memory, list(outputs.shape[:-1]), kept, tag
    # Activation checkpointing stops recomputing at the last saved tensor, which must not leave a step open.
    last = torch.empty(0, device="cpu")
    ctx.save_for_backward(outputs if weights is not None and weights.requires_grad else None, weights, last)


def _combine_gradients(ctx: Any, of_y: Tensor, of_slots: Tensor | None) -> tuple[Any, Any, Any]:
    """Returns the gradients of the outputs, of the weights and of the row values."""
    (outputs, weights, _), key = ctx.saved_tensors, ctx.state.key
    carried, kept = (of_slots, False) if weights is None else (weights, ctx.kept)
    rows, *_, factors = dispatch_along(
        key, ctx.memory, of_y, None, carried, kept, ctx.rows, "plain", "row-major", ctx.tag, True
    )
    if weights is None:
        return rows, None, None if of_slots is None else factors
    of_weights = None
    if outputs is not None:
        products = (rows.float() * outputs.float()).sum(-1, keepdim=True)
        narrow = _placeholder_rows(ctx.state, products)
        _, of_weights = combine_along(
            key, ctx.memory, narrow, None, False, False, None, products, of_y.shape[0], "plain", ctx.tag, None
        )
    return (rows * factors).to(rows.dtype), of_weights, None


def _setup_combine_along(ctx: Any, inputs: Any, output: Any) -> None:
    key, memory, outputs, weights, kept, *_, tag, _ = inputs
    _keep_for_combine(ctx, key, memory, outputs, weights, kept, tag)
    ctx.has_addend, ctx.has_values = inputs[6] is not None, inputs[7] is not None


def _combine_along_backward(ctx: Any, of_y: Tensor, of_slots: Tensor) -> tuple[Any, ...]:
    of_outputs, of_weights, of_values = _combine_gradients(ctx, of_y, of_slots if ctx.has_values else None)
    return _gradients_at(ctx, {2: of_outputs, 3: of_weights, 6: of_y if ctx.has_addend else None, 7: of_values})


combine_along.register_autograd(_combine_along_backward, setup_context=_setup_combine_along)


# ---- Steps ----


def step_of(key: str, ticket: Tensor) -> EagerStep:
    state = State.of(key)
    if (step := state.traced_steps.get(int(ticket))) is not None:
        return step
    if state.hold is None:
        raise ClosedError("epmesh: the group has been closed")
    raise OutOfOrderError("epmesh: the step has ended")


def _fake_ticket(*_: Any) -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


@_operator("send_dispatch")
def send_dispatch(
    key: str,
    x: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    scales: Tensor | None,
    valid_tokens: Tensor | None,
    placement: int,
    tag: int,
    wire: str,
    scale_layout: str,
    slab_rows: int,
    keep: bool,
) -> Tensor:
    state = State.of(key)
    step = EagerStep(
        state, False, x, ids, weights, scales, valid_tokens, placement, tag, wire, scale_layout, slab_rows, keep
    )
    state.traced_steps[step._ticket] = step
    return torch.tensor(step._ticket, dtype=torch.int64, device="cpu")


send_dispatch.register_fake(_fake_ticket)


@_operator("receive")
def receive(
    key: str,
    ticket: Tensor,
    x: Tensor,
    scales: Tensor | None,
    weights: Tensor | None,
    rows: list[int] | None,
    wire: str,
    scale_layout: str,
    tag: int,
    keep: bool,
    zero_padding: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns copies of the step's tensors, as State.allocate has them, then its counts, offsets and routes' memory.

    They have the given rows, or else the step's. `x` and `weights` are here for their gradients.
    """
    state, step = State.of(key), step_of(key, ticket)
    step.receive()
    form, sources = state.shape.format_of(wire, scale_layout, x, scales), step.sources
    used, per_token = len(sources), state.shape.layout == "per-token"
    copies = state.allocate(rows or list(sources.shape[:-1]), form, state.shape.hidden, per_token)
    by_row = [
        copies[0],
        scales_by_row(copies[1], form, copies[0].shape[-2]) if form.has_scales() else None,
        *copies[2:],
    ]
    parts = step.input, step.scales, sources, step.topk_ids, step.topk_weights
    stale = 0 if zero_padding else None
    for copy, part, padding in zip(by_row, parts, (stale, stale, -1, -1, 0), strict=True):
        if copy is not None and part is not None:
            copy[:used] = part
            if padding is not None:
                copy[used:] = padding
    if zero_padding:  # or a NaN that an earlier step left there would get into the gradients of the experts' weights
        for copy in by_row[:2]:
            if copy is not None:
                (copy.view(torch.uint8) if copy.element_size() == 1 else copy).masked_fill_(copies[2][..., :1] < 0, 0)
    if (memory := step._memory) is None:
        memory = state.device.empty([0], torch.uint8)
    else:
        step._register_routes()
    five: Five = copies[0], copies[1], copies[2], copies[3], copies[4]
    return *five, *_copy_index(state, step.counts, step.offsets, rows is not None), memory


@receive.register_fake  # type: ignore[untyped-decorator]
def _(
    key: str, ticket: Any, x: Tensor, scales: Any, weights: Any, rows: list[int], wire: str, layout: str, *args: Any
) -> tuple[Tensor, ...]:
    state = State.of(key)
    shape = state.shape
    tensors = state.allocate(rows, shape.format_of(wire, layout, x, scales), shape.hidden, shape.layout == "per-token")
    memory = state.routes_memory(x.shape[0]) if args[1] else state.device.empty([0], torch.uint8)
    return *tensors, *_index_tensors(state), memory


def _setup_receive(ctx: Any, inputs: Any, output: Any) -> None:
    key, _, x, _, _, _, wire, _, tag, _, _ = inputs
    _keep_for_dispatch(ctx, key, output[-1], x, tag, wire, output)


receive.register_autograd(_dispatch_along_backward, setup_context=_setup_receive)


def _fit(step: EagerStep, outputs: Tensor) -> Tensor:
    """Compiled code has the rows of the largest step, and on a CPU the library takes only those in use."""
    if not step._received:
        raise OutOfOrderError("epmesh: the step has not been received")
    used = len(step.sources)
    if outputs.dim() == 0 or len(outputs) < used:
        raise BadInputError(f"epmesh: outputs is {list(outputs.shape)} but the step's is {list(step.output.shape)}")
    return outputs[:used]


@_operator("send_combine")
def send_combine(key: str, ticket: Tensor, outputs: Tensor) -> Tensor:
    step = step_of(key, ticket)
    step.send_combine(_fit(step, outputs))
    return ticket.clone()


send_combine.register_fake(_fake_ticket)


@_operator("combine")
def combine(
    key: str,
    ticket: Tensor,
    outputs: Tensor,
    weights: Tensor | None,
    kept_weights: bool,
    addend: Tensor | None,
    tokens: int,
    memory: Tensor,
    tag: int,
    link: Tensor | None,
) -> Tensor:
    step = step_of(key, ticket)
    outputs = _fit(step, outputs)
    # The library writes only the valid rows, and a NaN in the others would get into the gradients of later layers.
    out = _along.allocate_sums(State.of(key), outputs, tokens, False)[0].zero_() if step._has_valid_tokens else None
    return step.combine(outputs, topk_weights=None if kept_weights else weights, addend=addend, out=out)


@combine.register_fake  # type: ignore[untyped-decorator]
def _(key: str, ticket: Any, outputs: Tensor, weights: Any, kept: bool, addend: Any, tokens: int, *_: Any) -> Tensor:
    return _along.allocate_sums(State.of(key), outputs, tokens, False)[0]


def _setup_combine(ctx: Any, inputs: Any, output: Any) -> None:
    key, _, outputs, weights, kept, addend, _, memory, tag, _ = inputs
    _keep_for_combine(ctx, key, memory, outputs, weights, kept, tag)
    ctx.has_addend = addend is not None


def _combine_backward(ctx: Any, of_y: Tensor) -> tuple[Any, ...]:
    of_outputs, of_weights, _ = _combine_gradients(ctx, of_y, None)
    return _gradients_at(ctx, {2: of_outputs, 3: of_weights, 5: of_y if ctx.has_addend else None})


combine.register_autograd(_combine_backward, setup_context=_setup_combine)
