"""Small batches, stand-in experts, and what one process computes with them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

EXPERTS, TOP_K, HIDDEN, MAX_TOKENS = 6, 2, 136, 8
SHAPE: dict[str, Any] = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": MAX_TOKENS}


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


def batch(seed: int, tokens: int) -> Batch:
    """The first token names one expert twice, and the second has an empty slot."""
    random = torch.Generator().manual_seed(seed)
    ids = torch.rand(tokens, EXPERTS, generator=random).topk(TOP_K).indices
    ids[:1, 1], ids[1:2, 0] = ids[:1, 0], -1
    return Batch(
        torch.randn(tokens, HIDDEN, generator=random).bfloat16(), ids, torch.rand(tokens, TOP_K, generator=random)
    )


def gain(expert: Any) -> Any:
    """An expert multiplies its rows by this."""
    return 1 + expert / 4


def expected(of: Batch, addend: Tensor | None = None) -> Tensor:
    """Returns the exact combine's result."""
    total = torch.zeros(of.x.shape)
    for ids, weights in zip(of.ids.T[:, :, None], of.weights.T[:, :, None], strict=True):
        total = torch.where(ids >= 0, total + (of.x.float() * gain(ids)).bfloat16() * weights, total)
    return (total if addend is None else total + addend).bfloat16()


def gains_by_row(rows: Tensor, offsets: Tensor, local: list[int]) -> Tensor:
    """Returns the gain of each row's expert, in the contiguous or the batched layout. It never waits for a GPU."""
    gains = rows.new_zeros((*rows.shape[:-1], 1), dtype=torch.float32)
    position = (gains + 1).flatten().cumsum(0).view_as(gains) - 1
    for at, expert in enumerate(local):
        start = at * rows.shape[1] if rows.dim() == 3 else offsets[at]
        gains = gains.masked_fill(position >= start, gain(expert))
    return gains


def run_experts(rows: Tensor, offsets: Tensor, local: list[int]) -> Tensor:
    return (rows.float() * gains_by_row(rows, offsets, local)).bfloat16()


def run_per_token(rows: Tensor, ids: Tensor | None, weights: Tensor | None, local: list[int]) -> Tensor:
    assert ids is not None and weights is not None
    factors = sum((weights * (ids == at) * gain(expert) for at, expert in enumerate(local)), weights * 0)
    return (rows.float() * factors.sum(-1, keepdim=True)).bfloat16()


def assert_same(got: Tensor, want: Tensor) -> None:
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_near(got: Tensor, want: Tensor, tolerance: float = 0.01) -> None:
    """The L2 error may be a few roundings to bfloat16, each of which is at most 0.004 of a value."""
    assert got.shape == want.shape
    error, size = float((got.float() - want.float()).norm()), float(want.float().norm())
    assert error <= tolerance * size
