"""The arithmetic with which DeepEP's tests make their inputs and check their results. It is plain PyTorch."""

import torch
from torch import Tensor

_BLOCK = 128  # the channels that share an FP8 scale
_FP8_MAX = 448.0


def _by_channel(by_block: Tensor, hidden: int) -> Tensor:
    return by_block.repeat_interleave(_BLOCK, 1)[:, :hidden]


def per_token_cast_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns [tokens, hidden] values as E4M3, and a float32 scale for each 128 channels."""
    peaks = torch.stack([block.abs().amax(1) for block in x.float().split(_BLOCK, 1)], 1).clamp(min=1e-4)
    return (x * _by_channel(_FP8_MAX / peaks, x.shape[1])).to(torch.float8_e4m3fn), peaks / _FP8_MAX


def per_token_cast_back(x_fp8: Tensor, x_scales: Tensor) -> Tensor:
    """Returns E4M3 values times their scales, as bfloat16. Scales of int32 are four UE8M0 exponents each."""
    if x_fp8.numel() == 0:
        return x_fp8.to(torch.bfloat16)
    scales = x_scales.reshape(len(x_fp8), -1)
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> shift & 255 for shift in (0, 8, 16, 24)], 2).flatten(1)
        scales = (exponents << 23).view(torch.float32)
    return (x_fp8.float() * _by_channel(scales, x_fp8.shape[1])).bfloat16()


def calc_diff(x: Tensor, y: Tensor) -> float:
    """Returns the squared distance of x and y, over the sum of the squared norms of x + 1 and y + 1."""
    x, y = torch.broadcast_tensors(x.double() + 1, y.double() + 1)
    return float((x - y).square().sum() / (x.square() + y.square()).sum())


def hash_tensor(t: Tensor) -> int:
    """Returns the sum of a tensor's bytes, read as int32."""
    return int(t.view(torch.int32).sum())


def inplace_unique(x: Tensor, num_slots: int) -> None:
    """Leaves in each row its distinct values of 0 to num_slots - 1, in falling order, and then -1."""
    falling = x.sort(1, descending=True).values.clamp(min=-1)
    falling[:, 1:].masked_fill_(falling[:, 1:] == falling[:, :-1], -1)
    x.copy_(falling.sort(1, descending=True).values)


def create_grouped_scores(scores: Tensor, group_idx: Tensor, num_groups: int) -> Tensor:
    """Returns [tokens, experts] scores, with 0 for the experts outside each token's groups."""
    experts = scores.shape[1]
    group_of = torch.arange(experts, device=scores.device) // (experts // num_groups)
    return scores * (group_idx[:, :, None] == group_of).any(1)
