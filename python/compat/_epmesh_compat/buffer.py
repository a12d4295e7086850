"""The calls that both buffers have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import epmesh
import torch
from torch import Tensor

from . import low_latency, normal, streams
from .low_latency import Combined, refuse
from .normal import Bias, Tokens
from .runtime import Runtime
from .streams import EventHandle, EventOverlap

# epmesh allocates for itself, so the size hints only give callers a number to pass back. It is the same for every
# shape, because Megatron-LM replaces its buffer whenever a hint grows.
SIZE_HINT = 1 << 20


@dataclass
class Config:
    """Tuning for DeepEP's kernels, which has no effect here."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return SIZE_HINT

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return SIZE_HINT


class BaseBuffer:
    num_sms: int = 20
    runtime: Runtime | None = None

    @property
    def _runtime(self) -> Runtime:
        if self.runtime is None:
            raise epmesh.ClosedError("epmesh: the buffer has been destroyed, or has not had update_memory_buffers")
        return self.runtime

    def destroy(self) -> None:
        """Leaves the other ranks. Memory is freed once no tensor views it. Calling it again does nothing."""
        runtime, self.runtime = self.runtime, None
        if runtime is not None:
            runtime.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 is there, which it is on every device."""
        return True

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        """Sets `num_sms`, which has no effect."""
        cls.num_sms = new_num_sms

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        """Returns an event for the work that is on the current stream."""
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> Any:
        """Returns the current stream, on which all calls run."""
        return torch.cuda.current_stream() if streams.uses_gpu() else torch.cpu.current_stream()

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """Returns new zeros that no call uses. Engines clear this after a failure, which epmesh does not need."""
        shape = [SIZE_HINT // dtype.itemsize] if size is None else size
        return torch.zeros(shape, dtype=dtype, device=streams.current_device())

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Returns the tokens for each rank, for each 8 ranks or None, and for each expert, then each token's ranks."""
        streams.wait_for(previous_event)
        return *normal.layout(topk_idx, num_experts, self._runtime.ranks), streams.finished(async_finish)

    def _dispatch(
        self,
        x: Tokens,
        handle: Any = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, Any, EventOverlap]:
        """Sends each token once to every rank that has one of its experts. x is a tensor, or one and its scales.

        It returns the rows, their local ids or -1, their weights, a list of the local experts' aligned counts, a handle
        and an event. With `num_worst_tokens` the tensors have that many rows, and the list is empty. With `handle`, x
        goes where that dispatch's did, and there are only rows and an event.
        """
        streams.wait_for(previous_event)
        with torch.no_grad():
            if handle is None:
                routing = is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
                received = normal.dispatch(self._runtime, x, *routing, expert_alignment, num_worst_tokens)
                return *received, streams.finished(async_finish)
            if topk_idx is not None or topk_weights is not None:
                raise epmesh.BadInputError("epmesh: a handle has its own topk_idx and topk_weights: leave them out")
            rows = normal.dispatch_again(self._runtime, x, handle)
            return rows, None, None, None, None, streams.finished(async_finish)

    def _internode_dispatch(
        self,
        x: Tokens,
        handle: Any = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, Any, EventOverlap]:
        """Is deep_ep.Buffer.dispatch without `num_worst_tokens`, over all ranks, on one host or many."""
        routing = is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        return self._dispatch(
            x, handle, None, None, *routing, expert_alignment, 0, config, previous_event, async_finish
        )

    def _combine(
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Any, EventOverlap]:
        """Returns each token's unweighted sum of its rows and the bias, that of its rows of weights, and an event."""
        streams.wait_for(previous_event)
        with torch.no_grad():
            return *normal.combine(self._runtime, x, handle, topk_weights, bias), streams.finished(async_finish)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> Combined:
        """Returns each token's weighted sum of its experts' outputs, an event and a hook.

        With `zero_copy` the outputs are in the handle's combine buffer, and x is not read. With `return_recv_hook` the
        result is there once the hook has run.
        """
        refuse(use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
        outputs = None if zero_copy else x
        return low_latency.combine(outputs, topk_idx, topk_weights, handle, out, async_finish, return_recv_hook)
