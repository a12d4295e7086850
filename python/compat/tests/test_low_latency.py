"""deep_ep's low-latency mode."""

from pathlib import Path
from unittest import mock

import deep_ep
import epmesh
import nixl_ep
import pytest
import torch
from _epmesh_compat import streams
from ranks import Job, Rank
from reference import EXPERTS, HIDDEN, MAX_TOKENS, assert_same, batch, expected

from .layers import deep_buffer, low_latency_layer, slab_outputs, without


def test_importing_loads_no_library_and_offers_no_later_interface() -> None:
    assert deep_ep.topk_idx_t == nixl_ep.topk_idx_t == torch.int64
    assert "libepmesh" not in Path("/proc/self/maps").read_text()
    assert not hasattr(deep_ep, "HybridEPBuffer") and not hasattr(deep_ep, "ElasticBuffer")


def test_layers_are_exact_whatever_the_most_tokens_of_each_call(job: Job) -> None:
    def main(rank: Rank) -> None:
        buffer = deep_buffer(rank)
        for seed, most in enumerate([5, 3, 8]):
            of = batch(seed + 10 * rank.number, 0 if seed == rank.number else most)
            assert_same(low_latency_layer(rank, buffer, of, tokens=most), expected(of))
        buffer.destroy()

    job.run(2, main)


@pytest.mark.parametrize("scales", ["plain", "rounded", "ue8m0"])
def test_a_hook_fills_the_rows_scales_counts_and_handle_that_came_before_it(cpu: Job, scales: str) -> None:
    def main(rank: Rank) -> None:
        buffer, batches = deep_buffer(rank), [batch(source, 7 - source) for source in range(3)]
        stats, (x, ids, _) = torch.full([2], 100, dtype=torch.int32), batches[rank.number]
        (rows, factors), counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 8, EXPERTS, stats, None, True, scales != "plain", scales == "ue8m0", return_recv_hook=True
        )
        assert hook is not None
        hook()
        assert rows.shape == (2, 24, HIDDEN) and rows.dtype == torch.float8_e4m3fn and factors.stride(1) == 1
        if scales == "ue8m0":
            factors = 2.0 ** (torch.stack([factors[..., 0] & 255, factors[..., 0] >> 8 & 255], -1) - 127)
        values = rows.float() * factors.repeat_interleave(128, -1)[..., :HIDDEN]
        tokens, ranges, *sizes = handle
        assert sizes == [8, HIDDEN, EXPERTS] and stats.tolist() == (counts + 100).tolist()
        for local in range(2):
            first = 0
            for source, of in enumerate(batches):
                sent = (of.ids == 2 * rank.number + local).any(1).nonzero().flatten()
                end = first + len(sent)
                assert ranges[local, source] == first << 32 | len(sent)
                assert tokens[local, first:end].tolist() == sent.tolist()
                torch.testing.assert_close(values[local, first:end], of.x[sent].float(), rtol=1 / 16, atol=1e-4)
                assert (factors[local, first:end].log2() % 1 == 0).all() or scales == "plain"
                first = end
            assert counts[local] == first
        rank.meet("done")

    cpu.run(3, main)


def test_a_dispatch_may_be_combined_never_or_again(job: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, of = deep_buffer(rank), batch(rank.number, 5)
        x, ids, weights = rank.put_batch(of)
        for _ in range(3):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 6, EXPERTS, use_fp8=False)
        outputs = rank.put(slab_outputs(rank.get(rows), rank.number))
        for zero_copy in True, False, True:
            if zero_copy:
                buffer.get_next_low_latency_combine_buffer(handle).copy_(outputs)
            out = rank.put(torch.zeros_like(of.x))
            given = rows if zero_copy else outputs
            y, _, hook = buffer.low_latency_combine(given, ids, weights, handle, False, zero_copy, False, True, out)
            assert hook is not None and y is out
            hook()
            assert_same(rank.get(out), expected(of))
        fewer = without(of, [1], 3)
        y, _, _ = buffer.low_latency_combine(outputs, rank.put(fewer.ids), weights, handle)
        assert_same(rank.get(y), expected(fewer))

    job.run(2, main)


@pytest.mark.parametrize("order", [(0, 1, 1), (1, 0, 0)])
def test_experts_may_work_in_place_whatever_the_order_of_the_combines(job: Job, order: tuple[int, ...]) -> None:
    def main(rank: Rank) -> None:
        buffer, halves, calls = deep_buffer(rank), [batch(rank.number + 2 * half, 3) for half in range(2)], []
        for x, ids, weights in map(rank.put_batch, halves):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 3, EXPERTS, use_fp8=False)
            calls.append((rows.copy_(rank.put(slab_outputs(rank.get(rows), rank.number))), ids, weights, handle))
        for half in order:
            assert_same(rank.get(buffer.low_latency_combine(*calls[half])[0]), expected(halves[half]))

    job.run(2, main)


@pytest.mark.parametrize("capturing", [False, True])
def test_slots_emptied_in_place_after_the_dispatch_add_nothing(cpu: Job, capturing: bool) -> None:
    def main(rank: Rank) -> None:
        buffer, of = deep_buffer(rank), batch(rank.number, 5)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(of.x, of.ids, 5, EXPERTS, use_fp8=False)
        of.ids[:, 0] = -1
        with mock.patch.object(streams, "capturing", lambda: capturing):
            y, _, _ = buffer.low_latency_combine(slab_outputs(rows, rank.number), of.ids, of.weights, handle)
        assert_same(y, expected(of))

    cpu.run(2, main)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_micro_batches_overlap(cpu: Job, order: tuple[int, int]) -> None:
    def main(rank: Rank) -> None:
        buffer, halves = deep_buffer(rank), [batch(rank.number + 2 * half, 6) for half in range(2)]
        sent = [
            buffer.low_latency_dispatch(of.x, of.ids, 6, EXPERTS, use_fp8=False, return_recv_hook=True) for of in halves
        ]
        results = []
        for half in order:
            (rows, _, handle, _, hook), of = sent[half], halves[half]
            assert hook is not None
            hook()
            outputs = slab_outputs(rows, rank.number)
            results.append((of, buffer.low_latency_combine(outputs, of.ids, of.weights, handle, return_recv_hook=True)))
        for of, (y, _, hook) in results:
            assert hook is not None
            hook()
            assert_same(y, expected(of))

    cpu.run(2, main)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("shrink", [False, True])
def test_a_death_raises_unless_the_buffer_may_shrink(cpu: Job, shrink: bool, steps_before: int) -> None:
    def main(rank: Rank) -> None:
        buffer, of = deep_buffer(rank, enable_shrink=shrink), batch(rank.number, 8)
        for _ in range(steps_before):
            low_latency_layer(rank, buffer, of)
        rank.meet("stepped")
        if rank.number == 1:
            rank.die()
        if not shrink:
            with pytest.raises(epmesh.Error, match=r"rank 1|ranks \[1\]"):
                low_latency_layer(rank, buffer, of)
        else:
            for _ in range(2):
                assert_same(low_latency_layer(rank, buffer, of), expected(without(of, [1], 2)))
                buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, EXPERTS)
                mask = torch.full([3], 7, dtype=torch.int32)
                buffer.low_latency_query_mask_buffer(mask)
                assert mask.tolist() == [0, 1, 0]
                buffer.low_latency_clean_mask_buffer()
        rank.store.set(f"done-{rank.number}", "1")
        rank.store.wait(["done-0", "done-2"])

    cpu.run(3, main, signals={1: 9})


def test_what_cannot_be_honoured_raises_and_uses_up_no_step(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, of = deep_buffer(rank), batch(0, 5)
        with pytest.raises(NotImplementedError, match="dispatch_wait_recv_cost_stats"):
            buffer.low_latency_dispatch(of.x, of.ids, 8, EXPERTS, None, torch.zeros(1))
        with pytest.raises(ValueError, match="5 tokens but num_max_dispatch_tokens_per_rank is 4"):
            buffer.low_latency_dispatch(of.x, of.ids, 4, EXPERTS)
        with pytest.raises(ValueError, match="set round_scale"):
            buffer.low_latency_dispatch(of.x, of.ids, 8, EXPERTS, use_ue8m0=True)
        with pytest.raises(ValueError, match="enable_shrink"):
            buffer.low_latency_update_mask_buffer(0, True)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(of.x, of.ids, 8, EXPERTS, use_fp8=False)
        with pytest.raises(NotImplementedError, match="use_logfmt"):
            buffer.low_latency_combine(rows, of.ids, of.weights, handle, use_logfmt=True)
        with pytest.raises(epmesh.OutOfOrderError, match="take the handle's combine buffer"):
            buffer.low_latency_combine(rows, of.ids, of.weights, handle, zero_copy=True)
        with pytest.raises(ValueError, match=r"must be \[5, 2\]"):
            buffer.low_latency_combine(rows, of.ids, of.weights[:4], handle)
        with pytest.raises(ValueError, match=r"the weights torch\.float32"):
            buffer.low_latency_combine(rows, of.ids, of.weights.bfloat16(), handle, return_recv_hook=True)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(slab_outputs(rows, 0))
        assert_same(buffer.low_latency_combine(rows, of.ids, of.weights, handle, zero_copy=True)[0], expected(of))
        with pytest.raises(epmesh.OutOfOrderError, match="before each combine"):
            buffer.low_latency_combine(rows, of.ids, of.weights, handle, zero_copy=True)
        buffer.destroy()
        with pytest.raises(epmesh.ClosedError, match="destroyed"):
            buffer.low_latency_dispatch(of.x, of.ids, 8, EXPERTS)

    cpu.run(1, main)
