"""deep_ep's normal mode."""

from typing import Any

import deep_ep
import torch
from _epmesh_compat import normal
from ranks import Job, Rank
from reference import EXPERTS, Batch, assert_near, assert_same, batch, expected, run_per_token
from torch import Tensor

from .layers import deep_buffer, low_latency_layer


def dispatch(buffer: deep_ep.Buffer, x: Any, routing: Tensor, **options: Any) -> Any:
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(routing, EXPERTS)
    return buffer.dispatch(x, None, per_rank, per_host, in_rank, per_expert, **options)


def arrivals(batches: list[Batch], rank: int) -> Batch:
    """Returns what one of the batches' ranks receives."""
    local = EXPERTS // len(batches)
    x, ids, weights = (torch.cat(parts) for parts in zip(*batches, strict=True))
    here = ids // local == rank
    sent = here.any(1)
    return Batch(x[sent], torch.where(here, ids % local, -1)[sent], (weights * here)[sent])


def test_the_layout_counts_tokens_for_ranks_and_hosts_and_slots_for_experts() -> None:
    per_rank, per_host, per_expert, in_rank = normal.layout(torch.tensor([[0, 1], [31, -1], [2, 16], [-1, -1]]), 32, 16)
    assert in_rank.nonzero().tolist() == [[0, 0], [1, 15], [2, 1], [2, 8]]
    assert per_rank.tolist() == [rank in (0, 1, 8, 15) for rank in range(16)]
    assert per_host is not None and per_host.tolist() == [2, 2]
    assert per_expert.tolist() == [expert in (0, 1, 2, 16, 31) for expert in range(32)]
    assert {per_rank.dtype, per_host.dtype, per_expert.dtype} == {torch.int32}
    assert normal.layout(torch.tensor([[0]]), 8, 8)[1] is None


def test_batches_longer_than_a_chunk_go_out_and_back_between_low_latency_steps(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, batches = deep_buffer(rank), [batch(0, 1100), batch(1, 0), batch(2, 9)]
        of, want, small = batches[rank.number], arrivals(batches, rank.number), batch(rank.number, 4)
        rows, ids, weights, counts, handle, event = dispatch(
            buffer, of.x, of.ids, topk_idx=of.ids, topk_weights=of.weights, expert_alignment=4, async_finish=True
        )
        event.current_stream_wait()
        assert_same(low_latency_layer(rank, buffer, small), expected(small))
        for got, part in zip((rows, ids, weights), want, strict=True):
            assert_same(got, part)
        assert counts == [(int((want.ids == local).sum()) + 3) // 4 * 4 for local in range(2)]
        sent = torch.tensor([int((each.ids // 2 == rank.number).any(1).sum()) for each in batches]).cumsum(0).tolist()
        assert handle[0][:, rank.number].tolist() == handle[-4].tolist() == sent

        outputs = run_per_token(rows, ids, weights, [2 * rank.number, 2 * rank.number + 1])
        y, summed, _ = buffer.combine(outputs, handle, bias=(of.x, of.x))
        assert summed is None
        assert_near(y, expected(of, 2 * of.x))
        assert_same(buffer.dispatch(-of.x, handle)[0], -want.x)
        assert_same(buffer.internode_dispatch(of.x, handle)[0], want.x)
        assert_same(buffer.internode_combine(outputs, handle, bias=(of.x, of.x))[0], y)

    cpu.run(3, main)


def test_combine_sums_every_entry_of_the_weights_in_float32(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, of = deep_buffer(rank), batch(rank.number, 20 * rank.number)
        rows, _, weights, _, handle, _ = dispatch(buffer, of.x, of.ids, topk_idx=of.ids, topk_weights=of.weights)
        assert_same(buffer.combine(rows, handle, weights)[1], of.weights * (of.ids >= 0))
        values = torch.tensor([[0.1, -1e-20], [1 / 3, 7e30], [-2.7, 0.0]])
        in_rank = buffer.get_dispatch_layout(of.ids, EXPERTS)[3]
        summed = buffer.combine(rows, handle, values[rank.number].expand(len(rows), 2))[1]
        assert_same(summed, (in_rank[:, :, None] * values).sum(1))

    cpu.run(3, main)


def test_fp8_rows_and_scales_go_by_the_ranks_of_each_token_alone(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, batches = deep_buffer(rank), [batch(0, 6), batch(1, 0), batch(2, 1)]
        of, want = batches[rank.number], arrivals(batches, rank.number)
        x = of.x.to(torch.float8_e4m3fn), of.x[:, :2].float().T.contiguous().T
        (rows, scales), ids, weights, counts, handle, _ = dispatch(buffer, x, of.ids)
        assert ids is None and weights is None and counts == [int((want.ids == local).sum()) for local in range(2)]
        assert_same(rows.float(), want.x.to(torch.float8_e4m3fn).float())
        assert_same(scales, want.x[:, :2].float())
        copies = buffer.get_dispatch_layout(of.ids, EXPERTS)[3].sum(1, keepdim=True)
        assert_same(buffer.combine(want.x, handle)[0], of.x * copies)

    cpu.run(3, main)


def test_the_worst_case_pads_the_rows_with_empty_slots(job: Job) -> None:
    def main(rank: Rank) -> None:
        buffer, batches = deep_buffer(rank), [batch(0, 5), batch(1, 3)]
        of, want = batches[rank.number], arrivals(batches, rank.number)
        x, ids, weights = rank.put_batch(of)
        rows, got_ids, got_weights, counts, handle, _ = buffer.dispatch(
            x, num_tokens_per_expert=torch.zeros(EXPERTS), topk_idx=ids, topk_weights=weights, num_worst_tokens=12
        )
        assert counts == [] and len(rows) == 12 and (rank.get(got_ids)[len(want.x) :] == -1).all()
        for got, part in zip((rows, got_ids, got_weights), want, strict=True):
            assert_same(rank.get(got)[: len(part)], part)
        local = [3 * rank.number + n for n in range(3)]
        outputs = run_per_token(rank.get(rows), rank.get(got_ids), rank.get(got_weights), local)
        assert_near(rank.get(buffer.combine(rank.put(outputs), handle)[0]), expected(of))

    job.run(2, main)
