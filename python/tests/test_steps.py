import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import epmesh
import pytest
import torch
import torch.distributed as dist
from ranks import Job, Rank, has_gpu
from reference import HIDDEN, SHAPE, TOP_K, Batch, assert_near, assert_same, batch, expected, run_experts, run_per_token


def serve(group: epmesh.Group, step: epmesh.Step) -> None:
    step.output.copy_(run_experts(step.input, step.offsets, group.placement.local()))


def test_layouts_give_the_references_result_on_uneven_batches(job: Job) -> None:
    def main(rank: Rank) -> None:
        layouts: list[dict[str, Any]] = [{"alignment": 4}, {"layout": "batched"}, {"layout": "per-token"}]
        for settings in layouts:
            with rank.group(**settings) as group:
                for tokens in (8, 0)[rank.number], 3:
                    mine = batch(rank.number, tokens)
                    step = group.dispatch(*rank.put_batch(mine)) if tokens else group.dispatch()
                    assert step.scales is None
                    if step.topk_ids is None:
                        serve(group, step)
                        assert_same(rank.get(step.combine()), expected(mine))
                    else:
                        outputs = run_per_token(step.input, step.topk_ids, step.topk_weights, group.placement.local())
                        assert_near(rank.get(step.combine(outputs)), expected(mine))
                group.check()

    job.run(2, main)


def test_ranks_meet_through_process_groups(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with pytest.raises(epmesh.BadInputError, match="init_process_group"):
            epmesh.Group(**SHAPE)
        rank.init_process_group()
        pair = dist.new_group([1, 2])
        groups = [epmesh.Group(**SHAPE), epmesh.Group(dist.group.WORLD, **SHAPE)]
        if rank.number == 0:
            with pytest.raises(epmesh.BadInputError, match="that has this rank"):
                epmesh.Group(pair, **SHAPE)
        else:
            groups.append(epmesh.Group(pair, **SHAPE))
            assert (groups[2].rank, groups[2].active()) == (rank.number - 1, [0, 1])
        mine = batch(rank.number, 5)
        for group in groups:
            step = group.dispatch(*mine)
            serve(group, step)
            assert_same(step.combine(), expected(mine))
        for group in groups:
            group.close()
            with pytest.raises(epmesh.ClosedError):
                group.mesh.peers()

    cpu.run(3, main)


def test_closing_is_silent_after_the_stores_host_has_gone(cpu: Job, capfd: pytest.CaptureFixture[str]) -> None:
    def main(rank: Rank) -> None:
        port = int(rank.store.get("port")) if rank.number else 0
        store = dist.TCPStore("127.0.0.1", port, is_master=rank.number == 0, wait_for_workers=False)
        rank.store.set("port", str(store.port))
        with epmesh.Group(dist.ProcessGroup(store, rank.number, 2), **SHAPE) as group:
            rank.meet("open")
            if rank.number == 0:
                rank.die()
            with pytest.raises(epmesh.PartialError):
                while True:
                    group.barrier()

    cpu.run(2, main, {0: signal.SIGKILL})
    assert "TCPStore" not in capfd.readouterr().err


def test_a_stores_exception_is_the_cause_of_the_error(cpu: Job) -> None:
    class Broken:
        def compare_set(self, key: str, old: str, new: str) -> bytes:
            raise OSError("no route to the store")

    def main(rank: Rank) -> None:
        with pytest.raises(epmesh.Error) as caught:
            epmesh.Mesh(Broken(), rank=0, ranks=1)
        assert str(caught.value.__cause__) == "no route to the store"

    cpu.run(1, main)


def test_two_steps_overlap_and_have_their_addresses_before_they_are_received(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group() as group:
            batches = [batch(10 * rank.number + at, 4 + at) for at in range(2)]
            steps = [group.send_dispatch(*rank.put_batch(mine), tag=at) for at, mine in enumerate(batches)]
            with pytest.raises(epmesh.OutOfOrderError):
                group.send_dispatch()
            for step in steps:
                early = step.input
                step.receive()
                assert step.input.data_ptr() == early.data_ptr()
                step.send_combine(run_experts(step.input, step.offsets, group.placement.local()))
            for step, mine in zip(steps, batches, strict=True):
                assert_same(rank.get(step.combine()), expected(mine))

    job.run(2, main)


def test_combine_takes_late_weights_an_addend_and_a_destination(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group() as group:
            mine, addend = batch(rank.number, 5), batch(7, 5).x
            x, ids, weights = rank.put_batch(mine)
            step, y = group.dispatch(x, ids.int()), rank.put(addend)
            serve(group, step)
            assert step.combine(topk_weights=weights, addend=y, out=y) is y
            assert_same(rank.get(y), expected(mine, addend))

    job.run(2, main)


def test_scales_have_the_same_values_in_every_layout_for_steps_and_routes(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(layout="batched") as group:
            x, ids, weights = rank.put_batch(batch(0, 7))
            routes, want = group.route(ids, weights), None
            for layout in "row-major", "column-major", "ue8m0":
                options: dict[str, Any] = {"wire": "fp8-pow2", "scale_layout": layout}
                step = group.dispatch(x, ids, weights, **options)
                for rows in step, routes.dispatch(x, **options):
                    assert rows.input.dtype == torch.float8_e4m3fn and rows.scales is not None
                    assert (rows.scales.stride(-2) == 1) == (layout != "row-major")
                    scales = rank.get(rows.scales)[rank.get(rows.sources)[..., 0] >= 0]
                    if layout == "ue8m0":
                        scales = 2.0 ** (scales.view(torch.uint8)[:, :2].int() - 127)
                    want = scales if want is None else want
                    assert want.shape == (12, 2)
                    assert_same(scales, want)
                step.abandon()

    job.run(1, main)


def test_opaque_rows_and_scales_arrive_as_they_were(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(wire="opaque", row_bytes=48, scale_bytes=8) as group:
            _, ids, weights = rank.put_batch(batch(0, 4))
            x, scales = torch.randint(255, (4, 48), dtype=torch.uint8), torch.rand(4, 2)
            step = group.dispatch(rank.put(x), ids, weights, scales=rank.put(scales))
            for rows in step, group.route(ids).dispatch(rank.put(x), scales=rank.put(scales)):
                tokens = rank.get(rows.sources)[:6, 1]
                assert_same(rank.get(rows.input)[:6], x[tokens])
                assert_same(rank.get(rows.scales)[:6].view(torch.float32), scales[tokens])

    job.run(1, main)


def test_strided_inputs_work(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group() as group:
            mine = batch(0, 4)
            step = group.dispatch(*(rank.put(tensor.repeat(1, 2))[:, : tensor.shape[1]] for tensor in mine))
            serve(group, step)
            assert_same(rank.get(step.combine()), expected(mine))

    job.run(1, main)


def test_refused_calls_give_both_values_and_use_up_no_step(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        group: Any = rank.group()
        x, ids, weights = mine = batch(0, 4)
        refusals: list[tuple[Callable[[], object], str]] = [
            (lambda: group.dispatch(*batch(0, 9)), "9 tokens but max_tokens is 8"),
            (lambda: group.dispatch(x[:, :100], ids, weights), "100.*136"),
            (lambda: group.dispatch(x.float(), ids, weights), "x is F32.*BF16"),
            (lambda: group.dispatch(x), "topk_ids is missing"),
            (lambda: group.dispatch(x, ids.numpy(), weights), "topk_ids is ndarray"),
            (lambda: group.dispatch(x.to_sparse(), ids, weights), "x is sparse"),
            (lambda: group.dispatch(x.tolist(), ids, weights, differentiable=True), "x is list"),
            (lambda: group.dispatch(*mine, placement=[[0]]), "placement is list"),
            (lambda: group.route(None), "topk_ids is NoneType"),
            (lambda: group.route(ids, rows=-1), "rows is -1"),
            (lambda: group.empty_routes().dispatch(None), "x is NoneType"),
            (lambda: group.empty_routes().combine(None), "outputs is NoneType"),
            (lambda: group.mask(3), "3 is given where a list"),
            (lambda: group.new_placement([0] * 6), "0 is given where a list"),
            (lambda: group.all_gather("text"), "str but must be bytes"),
            (lambda: rank.group(experts=6.0), "experts is 6.0"),
            (lambda: rank.group(max_local_experts=2**64 + 6), str(2**64 + 6)),
            (lambda: rank.group(device="gpu"), "'gpu'.*'cuda'"),
            (lambda: [rank.group(name="Tokens") for _ in range(2)], '"Tokens" is already open'),
            (lambda: epmesh.Group(rank.store, **SHAPE), "epmesh.Mesh"),
            (lambda: epmesh.Mesh(rank.store, rank=0, ranks=1025), "max_ranks is 1025"),
            (lambda: rank.mesh().set_timeout(float("nan")), "seconds"),
            (lambda: group.dispatch(x, ids, weights.double()), "topk_weights is torch.float64"),
            (lambda: group.dispatch(x.to("meta"), ids, weights), "on meta.*on cpu"),
            (lambda: group.dispatch(x.tolist(), ids, weights), "x is list"),
            (lambda: group.dispatch(x[0, 0], ids, weights), r"x is torch.bfloat16 \[\]"),
            (lambda: group.dispatch(x, ids + 6, weights), "token 0, slot 0"),
            (lambda: group.dispatch(*mine, wire="fp4"), "'fp4'.*'fp8'"),
            (lambda: group.dispatch(*mine, tag=-1), "-1"),
            (lambda: group.route(ids.float()), "F32"),
            (lambda: rank.group(dtype=torch.float32), "float32.*bfloat16"),
            (lambda: rank.group(top_k=65), "65.*64"),
            (lambda: rank.group(hidden=2**64 + 8), str(2**64 + 8)),
            (lambda: rank.group(device="meta"), "meta.*cpu"),
            (lambda: epmesh.Mesh(rank.store), "rank and ranks"),
        ]
        for call, message in refusals:
            with pytest.raises(epmesh.BadInputError, match=message):
                call()
        assert group.stats().steps == 0

        step = group.dispatch(*mine)
        serve(group, step)
        for out, message in (step.input[:4], "overlaps"), (torch.empty(HIDDEN, 4).bfloat16().T, "contiguous"):
            with pytest.raises(ValueError, match=message):
                step.combine(out=out)
        assert_same(step.combine(), expected(mine))
        for call in step.combine, step.receive, lambda: step.input, lambda: step.output, lambda: step.routes:
            with pytest.raises(epmesh.OutOfOrderError):
                call()
        group.close()
        with pytest.raises(epmesh.ClosedError):
            group.dispatch(*mine)

    cpu.run(1, main)


def test_numbers_and_bytes_may_be_numpys(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        numbers: Any = torch.arange(7).numpy()
        rank.mesh(rank=numbers[0], ranks=numbers[1])
        assert rank.group(experts=numbers[6]).all_gather(numbers) == {0: numbers.tobytes()}

    cpu.run(1, main)


def test_a_combine_is_refused_without_weights_or_after_a_write_to_what_it_reads(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group() as group:
            x, ids, weights = rank.put_batch(mine := batch(0, 4))
            for name in "counts", "offsets", "sources":
                step = group.dispatch(x, ids, weights)
                getattr(step, name)[:1].zero_()
                for call in step.combine, step.send_combine:
                    with pytest.raises(epmesh.BadInputError, match=f"{name} has been changed"):
                        call()
                step.abandon()
            step = group.dispatch(x, ids)
            serve(group, step)
            with pytest.raises(epmesh.OutOfOrderError, match="topk_weights is missing"):
                step.combine()
            assert_same(rank.get(step.combine(topk_weights=weights)), expected(mine))

    job.run(1, main)


def test_the_allocator_hears_of_routes_that_are_used_on_another_stream(tmp_path: Path) -> None:
    def main(rank: Any) -> None:
        with rank.group() as group:
            x, ids, weights = rank.put_batch(batch(0, 4))
            routes, step = group.route(ids, weights), group.dispatch(x, ids, weights, keep_routes=True)
            routes.dispatch(x)
            assert not rank.simulator.recorded
            with rank.other_stream():
                routes.dispatch(x)
                step.combine()
                stream = rank.simulator.stream()
            assert rank.simulator.recorded == {(of._memory.data_ptr(), stream) for of in (routes, step)}

    if has_gpu():
        pytest.skip("only the simulator shows the calls")
    Job(tmp_path, "simulator").run(1, main)


def test_ranks_that_disagree_are_refused(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with pytest.raises(epmesh.Error, match="hidden") as caught:
            rank.group(hidden=HIDDEN + rank.number)
        assert "mismatch" in caught.value.causes and caught.value.ranks == (1 - rank.number,)
        with pytest.raises(epmesh.Error, match="rma.*shm"):
            rank.group(ways=["rma", "device"])
        rank.meet("refused")

    cpu.run(2, main)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_what_a_caller_does_to_a_view_does_not_reach_later_steps(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group() as group:
            mine = batch(0, 4)
            with torch.inference_mode():
                step = group.dispatch(*mine)
                serve(group, step)
                step.combine()

            step = group.dispatch(*mine)
            step.output[:] = step.input * torch.ones((), requires_grad=True)
            torch.add(step.input[:1], 1, out=step.input.resize_(1, HIDDEN))
            with pytest.warns(UserWarning, match="differentiable=True"):
                step.combine()

            step = group.dispatch(*mine)
            assert not step.output.requires_grad
            serve(group, step)
            assert_same(step.combine(), expected(mine))

    cpu.run(1, main)


def test_gpu_reports_a_bad_id_later_and_refuses_host_tensors(gpu: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group() as group:
            mine = batch(0, 4)
            with pytest.raises(epmesh.BadInputError, match="x is on cpu"):
                group.dispatch(*mine)
            mine.ids[3, 1] = 77
            group.dispatch(*rank.put_batch(mine)).combine()
            rank.synchronize()
            with pytest.raises(epmesh.BadInputError, match="token 3, slot 1.*77"):
                group.check()

    gpu.run(1, main)


def test_a_graph_replays_with_new_batches_between_eager_steps_on_other_streams(gpu: Job) -> None:
    def sum_of_weights(of: Batch) -> torch.Tensor:
        return expected(Batch(of.x, of.ids.clamp(max=0), of.weights))  # expert 0 changes nothing

    def main(rank: Rank) -> None:
        with rank.group() as group:
            static, valid = rank.put_batch(batch(0, 8)), rank.put(torch.tensor([8], dtype=torch.int32))
            results = []

            def layer() -> None:
                step = group.dispatch(*static, valid_tokens=valid)
                results.append(step.combine(step.input))
                routes = group.route(static.ids, static.weights, valid_tokens=valid, most_tokens=8)
                results.append(routes.combine(routes.dispatch(static.x).input))

            with torch.no_grad():
                replay = rank.capture(layer)
            for tokens in 8, 3 + rank.number:
                mine = batch(tokens + rank.number, 8)
                for there, here in zip(static, mine, strict=True):
                    there.copy_(here)
                valid.fill_(tokens)
                replay()
                for y in results:
                    assert_same(rank.get(y)[:tokens], sum_of_weights(mine)[:tokens])
                with rank.other_stream():
                    step = group.dispatch(*static)
                    serve(group, step)
                    assert_same(rank.get(step.combine()), expected(mine))
            group.check()

    gpu.run(2, main)


def test_a_step_of_a_dropped_capture_is_discarded(gpu: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(in_flight=1) as group:
            mine, steps = batch(0, 4), []
            there = rank.put_batch(mine)
            rank.capture(lambda: steps.append(group.dispatch(*there)))
            steps[0].discard()
            step = group.dispatch(*there)
            serve(group, step)
            assert_same(rank.get(step.combine()), expected(mine))

    gpu.run(1, main)


def test_routes_carry_a_long_batch_again_and_again_at_any_width(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(stream_only=True) as group:
            mine = batch(rank.number, (19, 0)[rank.number])
            x, ids, weights = rank.put_batch(mine)
            routes = group.route(ids, weights)
            assert routes.rows == int(rank.get(routes.counts).sum()) > 0
            for width in HIDDEN, 24:
                rows = routes.dispatch(x[:, :width])
                assert rows.input.shape == (routes.rows, width)
                y = routes.combine(run_experts(rows.input, routes.offsets, group.placement.local()))
                assert_same(rank.get(y), expected(mine)[:, :width])

    job.run(2, main)


def test_collect_sums_without_weights_and_brings_values_home(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(layout="per-token") as group:
            mine = batch(rank.number, 11)
            x, ids, weights = rank.put_batch(mine)
            routes = group.route(ids, weights, rows=40)
            rows = routes.dispatch(x)
            assert rank.get(rows.topk_ids).shape == (40, TOP_K) and rank.get(rows.topk_ids)[22:].eq(-1).all()
            y, slots = routes.collect(rows.input, rows.topk_weights)
            reached = sum((mine.ids.div(3).floor() == owner).any(1, keepdim=True) for owner in range(2))
            assert_same(rank.get(y), mine.x * reached)
            assert_same(rank.get(slots), mine.weights * (mine.ids >= 0))

    job.run(2, main)


def test_a_steps_routes_outlast_it_and_are_freed_with_their_last_reference(job: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(layout="batched") as group:
            mine = batch(rank.number, 6)
            step = group.dispatch(*rank.put_batch(mine), keep_routes=True)
            routes, outputs = step.routes, run_experts(step.input, step.offsets, group.placement.local())
            step.combine(outputs)
            group.dispatch(*rank.put_batch(batch(9, 8))).combine()
            assert_same(rank.get(routes.combine(outputs)), expected(mine))
            assert len(group._state.routes) == 1
            del step, routes
            assert not group._state.routes

    job.run(2, main)
