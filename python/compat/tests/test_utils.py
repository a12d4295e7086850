"""What DeepEP's and NIXL EP's own programs import beside the buffers."""

import itertools
import os
import time
from unittest import mock

import deep_ep
import nixl_ep.utils
import pytest
import torch
import torch.distributed as dist
from deep_ep.utils import envs, math, testing
from ranks import Job, Rank
from reference import EXPERTS, assert_same, batch

from .layers import deep_buffer


def test_an_event_is_waited_for_at_the_end_of_a_block_and_may_be_released() -> None:
    handle = mock.Mock(nixl_ep.utils.EventHandle)
    with deep_ep.EventOverlap(handle) as event:
        handle.current_stream_wait.assert_not_called()
    with event(release_handle=True):
        assert event.event is handle
    assert handle.current_stream_wait.call_count == 2 and event.event is None


def test_the_default_timeout_has_a_name() -> None:
    assert nixl_ep.Buffer().timeout_ms == nixl_ep.buffer.DEFAULT_TIMEOUT_MS == 30000


def test_the_checks_and_the_routing_have_deepeps_values() -> None:
    assert math.calc_diff(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 1.0])) == pytest.approx(4 / 18)
    assert math.hash_tensor(torch.tensor([[1, 0, 0, 0, 2, 1, 0, 0]], dtype=torch.uint8)) == 259
    ranks = torch.tensor([[1, 3, 1, 1], [-1, 0, 2, 0], [-1, -1, -1, -1]])
    math.inplace_unique(ranks, 4)
    assert ranks.tolist() == [[3, 1, -1, -1], [2, 0, -1, -1], [-1, -1, -1, -1]]
    scores = math.create_grouped_scores(torch.arange(1, 13).view(2, 6), torch.tensor([[2, 0], [1, 2]]), 3)
    assert scores.tolist() == [[1, 2, 0, 0, 5, 6], [0, 0, 9, 10, 11, 12]]


def test_the_fp8_casts_are_those_of_a_dispatch(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, x, ids = deep_buffer(rank), batch(0, 8).x, torch.zeros(8, 1, dtype=torch.int64)
        (rows, scales), *_ = buffer.low_latency_dispatch(x, ids, 8, 1)
        want_rows, want_scales = math.per_token_cast_to_fp8(x)
        assert_same(rows[0].float(), want_rows.float())
        torch.testing.assert_close(scales[0], want_scales)
        backs = [math.per_token_cast_back(rows[0], scales[0])]
        for packed in False, True:
            (rows, scales), *_ = buffer.low_latency_dispatch(x, ids, 8, 1, round_scale=True, use_ue8m0=packed)
            backs.append(math.per_token_cast_back(rows[0], scales[0]))
        assert_same(backs[1], backs[2])
        for back in backs:
            torch.testing.assert_close(back, x, rtol=0.07, atol=1e-4)

    cpu.run(1, main)


def test_the_timers_tell_calls_from_their_hooks(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, (x, ids, weights) = deep_buffer(rank), batch(0, 2)
        clock = (float(tick**2) for tick in itertools.count())  # so the nth span takes 4n + 1

        def step() -> None:
            rows, _, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, 2, EXPERTS, use_fp8=False, return_recv_hook=True
            )
            assert hook is not None
            hook()
            hook = buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=True)[2]
            assert hook is not None
            hook()

        with mock.patch.object(time, "perf_counter", lambda: next(clock)):
            times = testing.bench_kineto(step, ("dispatch", "combine", "notify"), 2, num_kernels_per_period=2)
            assert times == [[9, 13], [17, 21], [0, 0]]
            assert testing.bench(step, num_warmups=1, num_tests=3) == (37, 33, 41)
        with pytest.raises(NotImplementedError, match="trace_path"):
            testing.bench_kineto(step, "dispatch", trace_path="trace.json")

    cpu.run(1, main)


def test_the_ranks_of_two_hosts_meet(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        if rank.number == 0:  # the store of init_dist shares this server, so the port is never free for another to take
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, multi_tenant=True)
            rank.store.set("port", str(server.port))
        os.environ.update(WORLD_SIZE="2", RANK=str(rank.number), MASTER_ADDR="127.0.0.1")
        os.environ.update(MASTER_PORT=rank.store.get("port").decode(), CUDA_VISIBLE_DEVICES="")
        number, size, group = envs.init_dist(0, 1, seed=5)
        assert (number, size, group.rank(), group.size()) == (rank.number, 2, rank.number, 2)
        assert torch.initial_seed() == 5 + number and torch.ones(1).dtype == torch.bfloat16
        rank.meet("done")

    cpu.run(2, main)
