"""Buffers, and layers with the stand-in experts of the epmesh package's tests."""

from typing import Any

import deep_ep
import torch
import torch.distributed as dist
from _epmesh_compat import streams
from ranks import Rank, SimulatedRank
from reference import EXPERTS, MAX_TOKENS, Batch, gain
from torch import Tensor


def prepare(rank: Rank) -> None:
    """A simulated tensor calls itself a CPU tensor. Each rank is a process of its own, so nothing needs restoring."""
    if isinstance(rank, SimulatedRank):
        vars(streams).update(device_of=lambda _: torch.device("cuda"), synchronize=rank.synchronize)


def deep_buffer(rank: Rank, **options: Any) -> deep_ep.Buffer:
    prepare(rank)
    rank.init_process_group()
    return deep_ep.Buffer(dist.group.WORLD, **options)


def slab_outputs(rows: Tensor, rank: int) -> Tensor:
    experts = torch.arange(len(rows), device=rows.device) + rank * len(rows)
    return (rows.float() * gain(experts)[:, None, None]).bfloat16()


def low_latency_layer(rank: Rank, buffer: Any, of: Batch, experts: int = EXPERTS, tokens: int = MAX_TOKENS) -> Tensor:
    x, ids, weights = rank.put_batch(of)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, tokens, experts, use_fp8=False)
    outputs = rank.put(slab_outputs(rank.get(rows), rank.number))
    return rank.get(buffer.low_latency_combine(outputs, ids, weights, handle)[0])


def without(of: Batch, ranks: list[int], local_experts: int) -> Batch:
    """Returns the batch with the slots of the ranks' experts empty."""
    lost = torch.isin(of.ids // local_experts, torch.tensor(ranks))
    return of._replace(ids=of.ids.masked_fill(lost, -1))
