"""nixl_ep, with ranks that come and go."""

import os
import signal
import time
from collections.abc import Callable
from types import SimpleNamespace
from unittest import mock

import deep_ep
import epmesh
import nixl_ep
import pytest
import torch
import torch.distributed as dist
from _epmesh_compat import low_latency, runtime, streams
from ranks import LIMIT_SECONDS, Job, Rank, SimulatedRank
from reference import EXPERTS, HIDDEN, Batch, assert_same, batch, expected

from .layers import low_latency_layer, prepare, slab_outputs, without


def nixl_buffer(rank: Rank, ranks: list[int], most_ranks: int = 3, timeout_ms: int = 30000) -> nixl_ep.Buffer:
    prepare(rank)
    buffer = nixl_ep.Buffer(rank=rank.number, tcp_store_group=rank.store, timeout_ms=timeout_ms)
    size = nixl_ep.Buffer.get_rdma_size_hint(8, HIDDEN, most_ranks, EXPERTS)
    buffer.update_memory_buffers(most_ranks, EXPERTS // most_ranks, size)
    buffer.connect_ranks(ranks)
    return buffer


def mask_of(rank: Rank, buffer: nixl_ep.Buffer) -> list[int]:
    mask = rank.put(torch.full([buffer.group_size], 7, dtype=torch.int32))
    buffer.query_mask_buffer(mask)
    return list(rank.get(mask).tolist())


def assert_serves(rank: Rank, buffer: nixl_ep.Buffer, mask: list[int], experts: int = EXPERTS) -> None:
    local, of = EXPERTS // len(mask), batch(rank.number, 8)
    of = of._replace(ids=of.ids.masked_fill(of.ids >= experts, -1))
    masked = [number for number, is_masked in enumerate(mask) if is_masked]
    assert_same(low_latency_layer(rank, buffer, of, experts), expected(without(of, masked, local)))
    assert mask_of(rank, buffer) == mask


def test_a_rank_joins_through_a_new_store_warms_up_alone_leaves_and_comes_back(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        if rank.number < 2:
            buffer = nixl_buffer(rank, [0, 1])
            assert_serves(rank, buffer, [0, 0, 1], experts=4)
        for resize in "first", "second":
            store = dist.PrefixStore(resize, rank.store)
            if rank.number < 2:
                buffer.set_tcp_store_group(store)
                buffer.connect_ranks([2], activate=False)
                buffer.set_tcp_store_group(None)
                assert_serves(rank, buffer, [0, 0, 1], experts=4)
                buffer.update_mask_buffer(2, False)
            else:
                buffer = nixl_buffer(rank, [])
                buffer.set_tcp_store_group(store)
                buffer.connect_ranks([0, 1, 2])
                for peer in 0, 1:
                    buffer.update_mask_buffer(peer, True)
                for _ in range(3):
                    assert_serves(rank, buffer, [1, 1, 0])
                buffer.clean_mask_buffer()
            rank.meet(resize)
            buffer.barrier()
            assert_serves(rank, buffer, [0, 0, 0])
            if rank.number < 2:
                buffer.disconnect_ranks([2])
                assert_serves(rank, buffer, [0, 0, 1], experts=4)
            else:
                buffer.destroy()

    cpu.run(3, main)


@pytest.mark.parametrize("removal", ["disconnect", "mask"])
def test_a_rank_that_is_removed_still_gets_its_last_combine(cpu: Job, removal: str) -> None:
    def main(rank: Rank) -> None:
        vars(runtime).update(_DRAIN_SECONDS=LIMIT_SECONDS)
        buffer, of = nixl_buffer(rank, [0, 1], most_ranks=2), batch(rank.number, 8)
        rows, _, handle, _, _ = buffer.dispatch(of.x, of.ids, 8, use_fp8=False)
        y, _, hook = buffer.combine(slab_outputs(rows, rank.number), of.ids, of.weights, handle, return_recv_hook=True)
        assert hook is not None
        if rank.number == 1:
            rank.meet("removing")
            time.sleep(0.1)
            hook()
            buffer.destroy()
        else:
            hook()
            rank.meet("removing")
            if removal == "mask":
                buffer.update_mask_buffer(1, True)
            else:
                buffer.disconnect_ranks([1])
            assert_serves(rank, buffer, [0, 1])
        assert_same(y, expected(of))

    cpu.run(2, main)


def test_after_a_barrier_a_live_rank_is_masked_at_once(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        vars(runtime).update(_DRAIN_SECONDS=LIMIT_SECONDS)
        buffer = nixl_buffer(rank, [0, 1], most_ranks=2)
        assert_serves(rank, buffer, [0, 0])
        buffer.barrier()
        buffer.update_mask_buffer(1 - rank.number, True)
        assert_serves(rank, buffer, [rank.number, 1 - rank.number])
        rank.meet("served")

    cpu.run(2, main)


@pytest.mark.parametrize("first_call", ["dispatch", "barrier"])
def test_a_rank_that_leaves_as_a_first_call_begins_costs_no_timeout(cpu: Job, first_call: str) -> None:
    def main(rank: Rank) -> None:
        vars(runtime).update(_REDIAL_SECONDS=0.5)
        buffer = nixl_buffer(rank, [0, 1], most_ranks=2, timeout_ms=1000 * LIMIT_SECONDS)
        rank.meet("connected")
        if rank.number == 1:
            return buffer.destroy()
        while buffer._runtime._mesh.peers():
            time.sleep(0.005)
        # The news comes just too late, and the timer that raises the timeout does not come too early.
        with mock.patch.object(epmesh.Mesh, "peers", lambda _: [1]), mock.patch("threading.Timer"):
            if first_call == "barrier":
                buffer.barrier()
            assert_serves(rank, buffer, [0, 1])

    cpu.run(2, main)


def test_ranks_that_have_warmed_up_with_different_sizes_take_steps_together(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, of = nixl_buffer(rank, [], most_ranks=2), batch(rank.number, 4)
        low_latency_layer(rank, buffer, of, tokens=4 + 4 * rank.number)
        buffer.connect_ranks([0, 1])
        for most in 4, 6:
            assert_same(low_latency_layer(rank, buffer, of, tokens=most), expected(of))

    cpu.run(2, main)


@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP])
def test_steps_wait_for_a_slow_starter_and_go_on_without_a_rank_that_dies_or_stops(cpu: Job, failure: int) -> None:
    def main(rank: Rank) -> None:
        buffer = nixl_buffer(rank, [0, 1], most_ranks=2, timeout_ms=2000)
        rank.store.set(f"pid-{rank.number}", str(os.getpid()))
        if failure == signal.SIGKILL and rank.number == 1:
            time.sleep(2.5)
        assert_serves(rank, buffer, [0, 0])
        rank.meet("stepped")
        if rank.number == 1:
            os.kill(os.getpid(), failure)
        for _ in range(2):
            assert_serves(rank, buffer, [0, 1])
            buffer.barrier()
        if failure == signal.SIGSTOP:
            os.kill(int(rank.store.get("pid-1")), signal.SIGKILL)

    cpu.run(2, main, signals={1: signal.SIGKILL})


@pytest.mark.parametrize("arrival", ["unmasked", "connected"])
def test_a_graph_that_was_captured_alone_is_replayed_with_a_rank_that_has_arrived_since(gpu: Job, arrival: str) -> None:
    def main(rank: Rank) -> None:
        buffer, of = nixl_buffer(rank, [], most_ranks=2), batch(rank.number, 4)
        x, ids, weights = rank.put_batch(of)
        out, other = rank.put(torch.zeros_like(of.x)), 1 - rank.number

        def layer() -> None:  # the experts return their rows as they are
            rows, _, handle, _, _ = buffer.dispatch(x, ids, 4, EXPERTS, use_fp8=False)
            buffer.combine(rows, ids, weights, handle, out=out)

        def unchanged(slots: Batch) -> torch.Tensor:
            return expected(slots._replace(ids=slots.ids.clamp(max=0)))

        step: Callable[[], None] = layer
        if arrival == "unmasked":
            buffer.connect_ranks([other], activate=False)
        if arrival == "unmasked" or rank.number == 0:
            layer()
            assert_same(rank.get(out), unchanged(without(of, [other], 3)))
            if isinstance(rank, SimulatedRank):  # it cannot capture PyTorch's kernels
                vars(low_latency).update(used_weights=lambda _, weights: weights)
            with mock.patch.object(streams, "capturing", lambda: True):
                step = rank.capture(layer)
        if arrival == "unmasked":
            buffer.update_mask_buffer(other, False)
        else:
            with mock.patch.object(streams, "current_device", lambda: torch.device(rank.device)):
                buffer.connect_ranks([other])
        rank.meet("arrived")  # so neither may wait for the other's first step
        step()
        assert_same(rank.get(out), unchanged(of))
        assert mask_of(rank, buffer) == [0, 0]

    gpu.run(2, main)


def test_ranks_meet_through_a_communicator(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        def allgather(value: object) -> list[object]:
            values: list[object] = [None, None]
            dist.all_gather_object(values, value)
            return values

        rank.init_process_group()
        comm = SimpleNamespace(Get_rank=lambda: rank.number, Get_size=lambda: 2, allgather=allgather)
        nixl, of = nixl_ep.Buffer(rank=rank.number, comm=comm), batch(rank.number, 3)
        nixl.update_memory_buffers(2, 3, 0)
        nixl.connect_ranks([0, 1])
        for buffer in nixl, deep_ep.Buffer(None, comm=comm):
            assert_same(low_latency_layer(rank, buffer, of), expected(of))

    cpu.run(2, main)


def test_high_throughput_calls_send_and_sum_rows(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, of = nixl_buffer(rank, [0, 1], most_ranks=2), batch(rank.number, 8)
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(of.ids, EXPERTS)
        rows, *_, handle, _ = buffer.ht_dispatch(of.x, None, per_rank, None, in_rank, per_expert, of.ids, of.weights)
        assert_same(buffer.ht_combine(rows, handle)[0], of.x * in_rank.sum(1, keepdim=True))

    cpu.run(2, main)


def test_ranks_and_experts_that_do_not_fit_are_refused(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, of = nixl_buffer(rank, [0]), batch(0, 2)
        with pytest.raises(ValueError, match="must be 2 for each of 1 to 3 ranks"):
            buffer.dispatch(of.x, of.ids, 8, 8)
        with pytest.raises(ValueError, match="connect them first"):
            buffer.update_mask_buffer(1, False)
        with pytest.raises(ValueError, match="cannot mask itself"):
            buffer.update_mask_buffer(0, True)
        with pytest.raises(ValueError, match=r"rank 3 is outside the buffer's 0\.\.2"):
            buffer.connect_ranks([3])
        with pytest.raises(ValueError, match="set up for 3"):
            buffer.update_memory_buffers(4, 2, 0)
        rows, _, handle, _, _ = buffer.dispatch(of.x, of.ids.clamp(max=1), 8, use_fp8=False)
        assert rows.shape == (2, 8, HIDDEN) and handle[1].shape == (2, 1) and handle[2:] == (8, HIDDEN)

    cpu.run(1, main)
