"""Setting up the ranks of one of DeepEP's test programs."""

import os
import random
from typing import Any

import torch
import torch.distributed as dist


def init_dist(local_rank: int, num_local_ranks: int, seed: int = 0) -> tuple[int, int, dist.ProcessGroup]:
    """Starts torch.distributed, and returns this rank, the number of ranks and a group of them all.

    Here WORLD_SIZE and RANK count hosts. The ranks meet at MASTER_ADDR and MASTER_PORT, by default 127.0.0.1:8361.
    New tensors are then bfloat16, and on this rank's GPU if there are any. The random seed is `seed` plus the rank.
    """
    rank = int(os.getenv("RANK", "0")) * num_local_ranks + local_rank
    ranks = int(os.getenv("WORLD_SIZE", "1")) * num_local_ranks
    place = f"tcp://{os.getenv('MASTER_ADDR', '127.0.0.1')}:{os.getenv('MASTER_PORT', '8361')}"
    if on_gpu := torch.cuda.is_available() and dist.is_nccl_available():
        torch.cuda.set_device(local_rank)
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if on_gpu else "gloo", init_method=place, rank=rank, world_size=ranks)
    torch.set_default_dtype(torch.bfloat16)
    torch.manual_seed(seed + rank)
    random.seed(seed + rank)
    group: Any = dist.new_group()
    return rank, ranks, group
