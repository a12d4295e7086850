"""NIXL EP's Buffer."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import epmesh
import torch.distributed as dist
from _epmesh_compat import low_latency
from _epmesh_compat.buffer import SIZE_HINT, BaseBuffer
from _epmesh_compat.runtime import START_SECONDS, Runtime
from torch import Tensor

DEFAULT_TIMEOUT_MS = 30000


class Buffer(BaseBuffer):
    """One rank's dispatches and combines, among ranks that come and go. All make their calls in one order.

    Call `update_memory_buffers` and `connect_ranks` first. Ranks meet in `tcp_store_group`, which may be any torch
    store, or else in the store of `group`, or through the mpi4py communicator `comm`. Low-latency calls go on without
    a rank that dies or is silent for `timeout_ms`, and the mask shows it. The other arguments have no effect.
    """

    def __init__(
        self,
        disable_ll_nvlink: bool = False,
        explicitly_destroy: bool = False,
        rank: int = 0,
        low_latency_mode: bool = True,
        group: dist.ProcessGroup | None = None,
        comm: Any = None,
        tcp_store_group: Any = None,
        timeout_ms: int = DEFAULT_TIMEOUT_MS,
    ) -> None:
        self.rank, self.group, self.comm, self.tcp_store_group = rank, group, comm, tcp_store_group
        self.explicitly_destroy, self.low_latency_mode = explicitly_destroy, low_latency_mode
        self.timeout_ms, self.group_size, self._local_experts = timeout_ms, 0, 0

    @staticmethod
    def get_rdma_size_hint(num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int) -> int:
        """Returns a number to give as `num_rdma_bytes`. It is not what epmesh allocates."""
        return SIZE_HINT

    get_low_latency_buffer_size_hint = get_rdma_size_hint

    def update_memory_buffers(
        self, num_ranks: int, num_experts_per_rank: int, num_rdma_bytes: int, num_nvl_bytes: int = 0
    ) -> None:
        """Sets, for good, how many ranks there can be. Rank r has the experts from r * num_experts_per_rank."""
        if self.runtime is None:
            self.runtime = Runtime(self.rank, num_ranks, self.timeout_ms / 1000, shrink=self.low_latency_mode)
        elif num_ranks != self.group_size:
            raise epmesh.BadInputError(
                f"epmesh: num_ranks is {num_ranks} but the buffer was set up for {self.group_size}: make a new one"
            )
        self.group_size, self._local_experts = num_ranks, num_experts_per_rank
        self.num_rdma_bytes, self.num_nvl_bytes = num_rdma_bytes, num_nvl_bytes

    def set_tcp_store_group(self, tcp_store_group: Any) -> None:
        """Replaces the store, which only `connect_ranks` uses."""
        self.tcp_store_group = tcp_store_group

    def _exchange(self, ranks: list[int], ours: str) -> list[str]:
        store = self.tcp_store_group
        if store is None and self.group is not None:
            store = self.group.get_group_store()
        if store is None and self.comm is not None:
            greetings = dict(self.comm.allgather((self.rank, ours)))
            return [greetings[rank] for rank in ranks]
        if not ranks:
            return []
        if store is None:
            raise epmesh.BadInputError("epmesh: the ranks have nowhere to meet: give tcp_store_group, group or comm")
        # A greeting has one reader, who deletes it, so none is left for a later call to mistake for a new one.
        for rank in ranks:
            store.set(f"epmesh-nixl/{self.rank}-to-{rank}", ours)
        keys = [f"epmesh-nixl/{rank}-to-{self.rank}" for rank in ranks]
        store.wait(keys, timedelta(seconds=START_SECONDS))
        theirs = [store.get(key).decode() for key in keys]
        for key in keys:
            store.delete_key(key)
        return theirs

    def connect_ranks(self, remote_ranks: Iterable[int], activate: bool = True) -> None:
        """Connects to ranks, which must name this one too. The list may have this rank, and ones that are connected.

        Without `activate` they stay masked, and another thread may take steps meanwhile.
        """
        self._runtime.connect(remote_ranks, self._exchange, activate)

    def disconnect_ranks(self, remote_ranks: Iterable[int]) -> None:
        """Masks ranks and closes the connections to them. They, or new processes with their numbers, can come back."""
        self._runtime.disconnect(remote_ranks)

    def update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank, or unmasks one that is connected. If steps were taken without it, it must unmask this too."""
        if mask:
            self._runtime.mask(rank_to_mask)
        else:
            self._runtime.unmask([rank_to_mask])

    def query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 0 for each active rank and 1 for the others to an int32 [num_ranks], in the stream's order."""
        self._runtime.query(mask_status)

    def clean_mask_buffer(self) -> None:
        """Unmasks all connected ranks. The next step masks again those that are gone."""
        self._runtime.unmask(self._runtime.connected)

    def barrier(self) -> None:
        """Returns when every active rank has called it, and masks those that fail meanwhile."""
        self._runtime.barrier()

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> low_latency.Dispatched:
        """Is like deep_ep.Buffer's, but a slab has room for as many ranks as have `num_experts` between them.

        That is by default all up to the highest that is not masked.
        """
        low_latency.refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
        runtime, local = self._runtime, self._local_experts
        least = max(runtime.wanted) + 1
        ranks, rest = (least, 0) if num_experts is None else divmod(num_experts, max(local, 1))
        if ranks < least:  # those above may have failed
            least = max(runtime.live()) + 1
        if rest or not least <= ranks <= self.group_size:
            raise epmesh.BadInputError(
                f"epmesh: num_experts is {num_experts} but must be {local} for each of {least} to {self.group_size} ranks"
            )
        return low_latency.dispatch(
            runtime,
            x,
            topk_idx,
            tokens=num_max_dispatch_tokens_per_rank,
            ranks=ranks,
            local_experts=local,
            sizes=(num_max_dispatch_tokens_per_rank, x.shape[-1]),
            stats=cumulative_local_expert_recv_stats,
            fp8=use_fp8,
            round_scale=round_scale,
            ue8m0=use_ue8m0,
            async_finish=async_finish,
            return_hook=return_recv_hook,
        )

    dispatch = low_latency_dispatch
    combine = BaseBuffer.low_latency_combine

    def get_next_combine_buffer(self, handle: Any) -> Tensor:
        """Returns where the experts write for a combine with `zero_copy`."""
        return low_latency.combine_buffer(handle)

    ht_dispatch = BaseBuffer._internode_dispatch
    ht_combine = BaseBuffer._combine
