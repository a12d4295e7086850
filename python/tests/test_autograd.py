"""Gradients and compiled code, which both go through the custom operators."""

import os
from collections.abc import Callable
from typing import Any

import epmesh
import pytest
import torch
from ranks import Job, Rank
from reference import HIDDEN, Batch, assert_near, assert_same, batch, expected, gain, run_experts, run_per_token
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Layer = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def compiled(rank: Rank, function: Callable[..., Any]) -> Any:
    """Inductor takes a minute to start on a CPU, so there it is only used when asked for."""
    backend = os.environ.get("EPMESH_TEST_COMPILER", "inductor" if rank.on_gpu else "aot_eager")
    return torch.compile(function, fullgraph=True, backend=backend)


def layer_of(group: epmesh.Group, way: str) -> Layer:
    """Returns a layer with a residual, whose experts share one trained scale."""
    local = group.placement.local()

    def experts(rows: epmesh.Step | epmesh.Rows, offsets: Tensor, scale: Tensor) -> Tensor:
        if rows.topk_ids is None:
            return run_experts(rows.input * scale, offsets, local)
        return run_per_token(rows.input * scale, rows.topk_ids, rows.topk_weights, local)

    def layer(x: Tensor, ids: Tensor, weights: Tensor, scale: Tensor) -> Tensor:
        if way == "routes":
            routes = group.route(ids, weights)
            return routes.combine(experts(routes.dispatch(x), routes.offsets, scale), addend=x)
        if way == "late weights":
            step = group.send_dispatch(x, ids)
            step.receive()
            step.send_combine(experts(step, step.offsets, scale))
            return step.combine(topk_weights=weights, addend=x)
        step = group.dispatch(x, ids, weights)
        step.output[:] = experts(step, step.offsets, scale)
        return step.combine(addend=x)

    return layer


def dense(x: Tensor, ids: Tensor, weights: Tensor, scale: Tensor) -> Tensor:
    return x + x * scale * (weights * gain(ids) * (ids >= 0)).sum(1, keepdim=True)


def gradients(layer: Layer, put: Callable[[Tensor], Tensor], mine: Batch) -> tuple[Tensor, ...]:
    """Returns the result of the layer taken twice, and the gradients of x, the weights and the scale."""
    x, weights, scale = (put(t).requires_grad_() for t in (mine.x, mine.weights, torch.linspace(0.5, 1.5, HIDDEN)))
    ids = put(mine.ids)
    y = layer(layer(x, ids, weights, scale), ids, weights, scale)
    return y, *torch.autograd.grad(y, (x, weights, scale), put(batch(99, len(x)).x))


def check_gradients(rank: Rank, group: epmesh.Group, layer: Layer) -> None:
    """Each rank has its own batch. Only the sum over the ranks of the scale's gradient is the reference's."""
    batches = [batch(number, 7 - 4 * number) for number in range(rank.size)]
    wanted = [gradients(dense, lambda t: t.float() if t.is_floating_point() else t, mine) for mine in batches]
    got = [rank.get(tensor) for tensor in gradients(layer, rank.put, batches[rank.number])]
    for tensor, want in zip(got[:3], wanted[rank.number], strict=False):
        assert_near(tensor, want.detach())
    shares = [
        torch.frombuffer(bytearray(v), dtype=torch.float32) for v in group.all_gather(got[3].numpy().tobytes()).values()
    ]
    assert_near(torch.stack(shares).sum(0), torch.stack([want[3] for want in wanted]).sum(0))
    group.check()


CASES: list[tuple[str, dict[str, Any]]] = [
    ("step", {"alignment": 4}),
    ("routes", {"layout": "per-token"}),
    ("late weights", {"layout": "batched", "max_local_experts": 4}),
    ("step", {"layout": "per-token"}),
    ("routes", {"alignment": 4, "combine": "local", "max_tokens": 2}),
    ("routes", {"layout": "batched", "max_local_experts": 4}),
]


def test_gradients_of_tokens_weights_and_experts_are_a_dense_layers(job: Job) -> None:
    def main(rank: Rank) -> None:
        for way, settings in CASES[:3] if rank.on_gpu else CASES:
            with rank.group(**settings) as group:
                if way != "routes":  # leave NaN where padding will be
                    poison = batch(5, 8)
                    group.dispatch(*rank.put_batch(poison._replace(x=poison.x * torch.nan))).combine()
                check_gradients(rank, group, layer_of(group, way))

    job.run(2, main)


def test_activation_checkpointing_recomputes_whole_steps(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(layout="per-token", in_flight=1) as group:
            layer = layer_of(group, "step")
            check_gradients(rank, group, lambda *args: checkpoint(layer, *args, use_reentrant=False))

    cpu.run(2, main)


def test_a_rank_whose_experts_get_nothing_takes_part_in_the_backward_pass(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group() as group:
            x, ids, weights = batch(rank.number, 4)
            ids = torch.zeros_like(ids)
            for along in False, True:
                x = x.detach().requires_grad_()
                if along:
                    routes = group.route(ids, weights)
                    rows = routes.dispatch(x).input
                    y = routes.combine(rows * 2 if len(rows) else torch.empty(0, HIDDEN).bfloat16())
                else:
                    step = group.dispatch(x, ids, weights)
                    y = step.combine(step.input * 2 if len(step.input) else None)
                y.sum().backward()
                assert_near(rank.get(x.grad), 2 * weights.sum(1, keepdim=True).expand_as(x))

            scale = torch.ones((), requires_grad=True)
            step = group.dispatch(torch.ones_like(x), ids, torch.ones_like(weights), differentiable=True)
            step.combine(step.input * scale if len(step.input) else None).sum().backward()
            assert scale.grad == (None if rank.number else 2 * ids.numel() * HIDDEN)

    cpu.run(2, main)


def test_rows_beyond_the_valid_tokens_have_results_and_gradients_of_zero(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
        with rank.group() as group:
            x, ids, weights = batch(0, 6)
            valid, needed = torch.tensor([3], dtype=torch.int32), (x.requires_grad_(), weights.requires_grad_())
            step = group.dispatch(x, ids, weights, valid_tokens=valid)
            results = [step.combine(step.input)]
            routes = group.route(ids, weights, valid_tokens=valid)
            results.append(routes.combine(routes.dispatch(x).input))
            for y in results:
                for rows in y, *torch.autograd.grad(y[:3].sum(), needed):
                    assert rows[:3].any() and not rows[3:].any()

    cpu.run(1, main)


def test_a_differentiable_step_refuses_wrong_shapes_and_fills_out_after_a_failure(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        group, mine = rank.group(), batch(1, 8)
        group.barrier()
        if rank.number == 0:
            group.mask([1])
            step, out = group.dispatch(*mine, differentiable=True), torch.zeros_like(mine.x)
            wrong: list[dict[str, Any]] = [{"outputs": torch.zeros(50, HIDDEN).bfloat16()}, {"out": out.float()}]
            for arguments in wrong:
                with pytest.raises(epmesh.BadInputError, match=f"{next(iter(arguments))} is"):
                    step.combine(**arguments)
            with pytest.raises(epmesh.PartialError) as caught:
                step.combine(run_experts(step.input, step.offsets, [0, 1, 2]), out=out)
            whole = (mine.ids < 3).all(1)
            assert caught.value.result is out and whole.any()
            assert_same(out[whole], expected(mine)[whole])
        rank.meet("done")

    cpu.run(2, main)


def test_a_quantised_wire_refuses_tokens_that_need_a_gradient(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(wire="fp8") as group:
            x, ids, weights = batch(0, 4)
            for call in lambda x: group.dispatch(x, ids, weights), group.route(ids).dispatch:
                with pytest.raises(epmesh.BadInputError, match="'fp8'.*detach"):
                    call(x.requires_grad_())

    cpu.run(1, main)


def test_a_compiled_rank_steps_with_an_eager_one_at_any_batch_size(hardware: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(max_local_experts=4) as group, torch.no_grad():
            local = group.placement.local()

            def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
                unused = group.dispatch(x, ids, weights, wire="fp8", scale_layout="column-major", tag=1)
                step = group.dispatch(x, ids, weights, tag=2)
                unused.combine()  # which the peer waits for all the same
                return step.combine(run_experts(step.input, step.offsets, local))

            run = compiled(rank, layer) if rank.number == 0 else layer
            for tokens in 8, 3, 5:
                mine = batch(rank.number + tokens, tokens)
                assert_same(rank.get(run(*rank.put_batch(mine))), expected(mine))

    hardware.run(2, main)


def test_layers_with_their_own_placements_and_tags_are_compiled_and_differentiable(hardware: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group() as group:

            def layer(x: Tensor, ids: Tensor, weights: Tensor, placement: epmesh.Placement, tag: int) -> Any:
                step = group.dispatch(x, ids, weights, placement=placement, tag=tag)
                routes = group.route(ids, weights, placement=placement, tag=tag, most_tokens=8)
                return step.counts, routes.counts, step.combine(step.input)

            mine = batch(0, 8)
            x, ids, weights = rank.put_batch(mine)
            wanted = 2 * torch.stack([(mine.ids == expert).any(1).sum() for expert in range(6)]).int()
            placements = [group.new_placement([[(expert + at) % 2] for expert in range(6)]) for at in range(3)]
            for run, tokens in (compiled(rank, layer), x), (layer, x.detach().requires_grad_()):
                for tag, placement in enumerate(placements):
                    for counts in run(tokens, ids, weights, placement, tag)[:2]:
                        assert_same(rank.get(counts), wanted[placement.local()])

    hardware.run(2, main)


@pytest.mark.parametrize(("way", "settings"), CASES[:3])
def test_compiled_layers_have_gradients(hardware: Job, way: str, settings: dict[str, Any]) -> None:
    def main(rank: Rank) -> None:
        with rank.group(**settings) as group:
            layer = layer_of(group, way)
            check_gradients(rank, group, compiled(rank, layer) if rank.number == 0 else layer)

    hardware.run(2, main)
