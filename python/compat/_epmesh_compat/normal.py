"""Normal mode: a batch of any length goes along routes in the per-token layout, to tensors that the caller keeps."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import epmesh
import torch
from torch import Tensor

from . import streams
from .low_latency import check_batch
from .runtime import Channel, Runtime, Shape, dtype_name

Tokens: TypeAlias = Tensor | tuple[Tensor, Tensor]
Bias: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None

_NODE_RANKS = 8  # DeepEP takes every so many ranks for one host
_LEAST_HIDDEN = 256  # leaves room in a chunk for the rows of _sum_weights


class Way(NamedTuple):
    """What later calls need of a dispatch. `slots` are the received ids."""

    channel: Channel
    routes: epmesh.Routes
    slots: Tensor


class Handle(NamedTuple):
    """One dispatch. What DeepEP's tests read is where they look for it, for one host or for several.

    `row_ends` has the row at which each source's end. It is this rank's column of `prefix_matrix`, whose others are 0.
    """

    prefix_matrix: Tensor
    way: Way
    row_ends: Tensor
    source_tokens: Tensor
    is_token_in_rank: Tensor | None
    source_ranks: Tensor


def local_experts(experts: int, ranks: int) -> int:
    if experts <= 0 or experts % ranks:
        raise epmesh.BadInputError(f"epmesh: there are {experts} experts: give a multiple of the {ranks} ranks")
    return experts // ranks


def _count(ids: Tensor, kinds: int) -> Tensor:
    """Returns how often each of 0 to kinds - 1 occurs. Unlike bincount, it does not wait for a GPU."""
    bins = ids.reshape(-1).long() + 1
    counts = torch.zeros(kinds + 1, dtype=torch.int32, device=ids.device)
    return counts.scatter_add_(0, bins, torch.ones_like(bins, dtype=torch.int32))[1:]


def layout(ids: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Returns the tokens for each rank, host and expert, and the ranks of each token."""
    owners = ids.long().div(local_experts(experts, ranks), rounding_mode="floor") + 1
    in_rank = torch.zeros(len(ids), ranks + 1, dtype=torch.bool, device=ids.device).scatter_(1, owners, True)
    in_rank = in_rank[:, 1:].contiguous()
    per_node = None
    if ranks > _NODE_RANKS and ranks % _NODE_RANKS == 0:
        per_node = in_rank.view(len(ids), ranks // _NODE_RANKS, _NODE_RANKS).any(2).sum(0, dtype=torch.int32)
    return in_rank.sum(0, dtype=torch.int32), per_node, _count(ids, experts), in_rank


def _bytes(rows: Tensor) -> Tensor:
    """Returns a tensor with one row for each token as uint8 [tokens, bytes]."""
    width = rows.shape[1:].numel() * rows.element_size()
    return rows.contiguous().view(-1).as_strided([rows.numel()], [1]).view(torch.uint8).view(len(rows), width)


def _typed(rows: Tensor | None, like: Tensor) -> Tensor:
    assert rows is not None
    return rows.view(-1).view(like.dtype).view(len(rows), *like.shape[1:])


def _send(channel: Channel, routes: epmesh.Routes, x: Tokens) -> tuple[Tokens, epmesh.Rows]:
    if isinstance(x, tuple):
        rows = routes.dispatch(_bytes(x[0]), scales=_bytes(x[1]), wire="opaque")
        return (_typed(rows.input, x[0]), _typed(rows.scales, x[1])), rows
    if dtype_name(x) != channel.shape.dtype:
        rows = routes.dispatch(_bytes(x), wire="opaque")
        return _typed(rows.input, x), rows
    rows = routes.dispatch(x)
    return rows.input, rows


def _way(handle: Any) -> Way:
    if not isinstance(handle, tuple | list) or len(handle) < 2 or not isinstance(handle[1], Way):
        raise epmesh.BadInputError(f"epmesh: handle is a {type(handle).__name__}: give a normal dispatch's own")
    return handle[1]


def dispatch_again(runtime: Runtime, x: Tokens, handle: Any) -> Tokens:
    channel, routes, _ = _way(handle)
    received, _ = _send(channel, routes, x)
    runtime.check(channel, shrink=False)
    return received


def dispatch(
    runtime: Runtime,
    x: Tokens,
    in_rank: Tensor | None,
    per_expert: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    alignment: int,
    worst_tokens: int,
) -> tuple[Tokens, Tensor | None, Tensor | None, list[int], Handle]:
    values, ranks = x[0] if isinstance(x, tuple) else x, runtime.ranks
    if per_expert is None or alignment < 1:
        raise epmesh.BadInputError("epmesh: dispatch needs num_tokens_per_expert, and an expert_alignment of 1 or more")
    local = local_experts(len(per_expert), ranks)
    if ids is not None:
        slots, experts = ids, len(per_expert)
    elif in_rank is not None and weights is None:  # each rank stands for one expert
        slots, experts = torch.where(in_rank, torch.arange(ranks, device=in_rank.device), -1), ranks
    else:
        raise epmesh.BadInputError("epmesh: dispatch needs topk_idx, or else is_token_in_rank and no topk_weights")
    check_batch(values, slots)

    dtype = "float16" if values.dtype == torch.float16 else "bfloat16"
    chunk = 512 if ranks <= _NODE_RANKS else 128
    shape = Shape("per-token", dtype, max(values.shape[1], _LEAST_HIDDEN), slots.shape[1], experts, chunk)
    channel = runtime.channel(shape, values)
    most_tokens = -(-worst_tokens // ranks) if streams.capturing() else 0
    routes = channel.group.route(slots, weights, rows=worst_tokens, most_tokens=most_tokens)
    received, rows = _send(channel, routes, x)
    assert rows.topk_ids is not None

    if worst_tokens:
        counts = []
    elif ids is not None:  # the routes count an expert once for a token, but callers make room for each slot
        counts = _count(rows.topk_ids, local).tolist()
    else:
        theirs = channel.group.all_gather(" ".join(map(str, per_expert.tolist())).encode()).values()
        first = runtime.rank * local
        counts = [sum(map(int, each)) for each in zip(*(sent.split()[first : first + local] for sent in theirs))]
    runtime.check(channel, shrink=False)

    row_ends = routes.offsets[1:].clone()
    matrix = row_ends.new_zeros(ranks, ranks)
    matrix[:, runtime.rank] = row_ends
    way = Way(channel, routes, rows.topk_ids)
    handle = Handle(matrix, way, row_ends, rows.sources[:, 1], in_rank, rows.sources[:, 0])
    received_ids = None if ids is None else rows.topk_ids.to(ids.dtype, copy=True)
    return received, received_ids, rows.topk_weights, [-(-n // alignment) * alignment for n in counts], handle


def _sum_weights(way: Way, weights: Tensor) -> Tensor:
    """Returns each token's float32 sum of all entries of its rows of weights.

    Only 16-bit values are summed on their way home, and those hold a byte exactly. So each rank puts its row's bytes in
    a block that is zero on all others, that of the token's first slot here.
    """
    rows, slots = way.slots.shape
    if weights.dtype != torch.float32 or weights.dim() != 2 or len(weights) != rows:
        raise epmesh.BadInputError(
            f"epmesh: topk_weights is {weights.dtype} {list(weights.shape)} but must be torch.float32 [{rows}, top_k]"
        )
    here = way.slots >= 0
    first = here & (here.cumsum(1) == 1)
    blocks = (first[:, :, None] * _bytes(weights)[:, None, :]).to(getattr(torch, way.channel.shape.dtype))
    home, _ = way.routes.collect(blocks.flatten(1))
    return home.to(torch.uint8).view(-1).view(torch.float32).view(len(home), slots, weights.shape[1]).sum(1)


def combine(
    runtime: Runtime, x: Tensor, handle: Any, weights: Tensor | None, bias: Bias
) -> tuple[Tensor, Tensor | None]:
    way = _way(handle)
    terms = [term for term in (bias if isinstance(bias, tuple) else [bias]) if term is not None]
    y, _ = way.routes.collect(x, addend=sum(terms[1:], terms[0]) if terms else None)
    summed = None if weights is None else _sum_weights(way, weights)
    runtime.check(way.channel, shrink=False)
    return y, summed
