"""DeepEP's Buffer."""

from __future__ import annotations

from typing import Any

import epmesh
import torch.distributed as dist
from _epmesh_compat import low_latency, normal, streams
from _epmesh_compat.buffer import SIZE_HINT, BaseBuffer
from _epmesh_compat.runtime import Runtime
from torch import Tensor

_TIMEOUT_SECONDS = 100.0  # DeepEP's


class Buffer(BaseBuffer):
    """One rank's dispatches and combines, in both modes. All ranks make their calls in one order.

    The constructor connects the ranks of `group`, or else of the mpi4py communicator `comm`. Memory is allocated by the
    first dispatch of each shape. With `enable_shrink`, low-latency calls go on without a rank that fails, and the mask
    shows it. Otherwise they raise. The other arguments are tuning for DeepEP, and have no effect.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        if group is None and comm is None:
            raise epmesh.BadInputError("epmesh: the ranks have nowhere to meet: give group or comm")
        self.group = comm if group is None else group
        self.rank: int = comm.Get_rank() if group is None else group.rank()
        self.group_size: int = comm.Get_size() if group is None else group.size()
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = num_nvl_bytes, num_rdma_bytes, low_latency_mode
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink

        def exchange(ranks: list[int], ours: str) -> list[str]:
            greetings: list[Any] = [None] * self.group_size
            if group is None:
                greetings = comm.allgather(ours)
            else:
                dist.all_gather_object(greetings, ours, group)
            return [greetings[rank] for rank in ranks]

        self.runtime = Runtime(self.rank, self.group_size, _TIMEOUT_SECONDS, enable_shrink)
        self.runtime.connect(range(self.group_size), exchange)

    dispatch = BaseBuffer._dispatch
    internode_dispatch = BaseBuffer._internode_dispatch
    combine = internode_combine = BaseBuffer._combine

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Returns a number to give as `num_rdma_bytes`. It is not what epmesh allocates."""
        return SIZE_HINT

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> low_latency.Dispatched:
        """Sends each token to its experts, and returns their slabs of rows, their counts, a handle, an event and a hook.

        The rows are [local experts, ranks * most tokens, hidden], and with FP8 they are paired with column-major scales.
        With `return_recv_hook` they are there once the hook has run. They and the counts are the buffer's memory, which
        has room for two dispatches, and which the next one after their combine uses again.
        """
        low_latency.refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
        return low_latency.dispatch(
            self._runtime,
            x,
            topk_idx,
            tokens=num_max_dispatch_tokens_per_rank,
            ranks=self.group_size,
            local_experts=normal.local_experts(num_experts, self.group_size),
            sizes=(num_max_dispatch_tokens_per_rank, x.shape[-1], num_experts),
            stats=cumulative_local_expert_recv_stats,
            fp8=use_fp8,
            round_scale=round_scale,
            ue8m0=use_ue8m0,
            async_finish=async_finish,
            return_hook=return_recv_hook,
        )

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """Returns where the experts write for a combine with `zero_copy`."""
        return low_latency.combine_buffer(handle)

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Nothing needs cleaning. With `enable_shrink` it is a barrier that masks the ranks which fail."""
        if self._runtime.shrink and not streams.capturing():
            self._runtime.barrier()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks or unmasks a rank. If steps were taken without it, it must unmask this rank too."""
        if not self.enable_shrink:
            raise epmesh.BadInputError("epmesh: the mask cannot be changed: make the buffer with enable_shrink=True")
        if mask:
            self._runtime.mask(rank_to_mask)
        else:
            self._runtime.unmask([rank_to_mask])

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each rank that is masked or has failed to an int32 [ranks], in the stream's order."""
        self._runtime.query(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks all ranks. The next step masks again those that are gone."""
        self._runtime.unmask(range(self.group_size))
