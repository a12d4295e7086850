import pickle
import signal
import weakref
from typing import Any

import epmesh
import pytest
import torch
from ranks import Job, Rank
from reference import EXPERTS, HIDDEN, SHAPE, assert_same, batch, expected, gain, run_experts
from torch import Tensor


def take_step(rank: Rank, group: epmesh.Group, seed: int, placement: epmesh.Placement | None = None) -> None:
    mine = batch(seed, 8)
    step = group.dispatch(*rank.put_batch(mine), placement=placement)
    y = step.combine(run_experts(step.input, step.offsets, (placement or group.placement).local()))
    rank.synchronize()
    group.check()
    assert_same(rank.get(y), expected(mine))


def test_the_error_of_a_death_has_the_rank_the_lost_tokens_and_the_other_results(job: Job) -> None:
    def main(rank: Rank) -> None:
        group, mine = rank.group(), batch(1, 8)
        rank.meet("open")
        if rank.number == 1:
            rank.die()
        step = group.dispatch(*rank.put_batch(mine))
        with pytest.raises(epmesh.PartialError) as caught:
            y = step.combine(run_experts(step.input, step.offsets, group.placement.local()))
            rank.synchronize()
            group.check()
        error, lost = caught.value, (mine.ids >= 3).any(1)
        assert error.ranks == (1,) and error.causes & {"gone", "masked"}
        assert list(error.tokens) == lost.nonzero().flatten().tolist() and not lost.all()
        assert_same(rank.get(y if rank.on_gpu else error.result)[~lost], expected(mine)[~lost])
        assert pickle.loads(pickle.dumps(error)).tokens == error.tokens

        active = rank.put(torch.zeros(2, dtype=torch.int32))
        group.write_active(active)
        assert (rank.get(active).tolist(), group.active()) == ([1, 0], [0])

    job.run(2, main, {1: signal.SIGKILL})


def test_calls_along_routes_raise_with_their_results(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        group, mine = rank.group(), batch(1, 20)
        routes = group.route(mine.ids, mine.weights)
        rank.meet("routed")
        if rank.number == 1:
            rank.die()
        with pytest.raises(epmesh.PartialError) as dispatched:
            routes.dispatch(mine.x)
        with pytest.raises(epmesh.PartialError) as combined:
            routes.combine(run_experts(dispatched.value.result.input, routes.offsets, [0, 1, 2]))
        whole = [token for token in range(20) if token not in combined.value.tokens]
        assert whole == (mine.ids < 3).all(1).nonzero().flatten().tolist() != []
        assert_same(combined.value.result[whole], expected(mine)[whole])

    cpu.run(2, main, {1: signal.SIGKILL})


def test_survivors_agree_and_repeat_the_step_on_replicas(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        group = rank.group(max_local_experts=4)
        group.placement.set(epmesh.plan(range(3), experts=EXPERTS, min_replicas=2))
        take_step(rank, group, rank.number)
        rank.meet("stepped")
        if rank.number == 2:
            rank.die()
        with pytest.raises(epmesh.PartialError):
            while True:
                group.barrier()
        assert group.agree().ranks == [0, 1]
        take_step(rank, group, rank.number)
        stats = group.stats()
        assert (stats.peers[2].active, stats.peers[2].failures, stats.peers[1 - rank.number].way) == (False, 1, "shm")

    cpu.run(3, main, {2: signal.SIGKILL})


def test_a_plan_from_the_measured_load_replicates_the_busy_expert(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with rank.group(max_local_experts=4) as group:
            layer = group.new_placement([[expert % 2] for expert in range(EXPERTS)])
            assert layer.local() == list(range(rank.number, EXPERTS, 2))
            x, ids, weights = batch(0, 8)
            group.dispatch(x, torch.full_like(ids, 5), weights, placement=layer).combine()
            loads = [pickle.loads(value) for value in group.all_gather(pickle.dumps(layer.load())).values()]
            assert loads == [[0] * 6, [0, 0, 0, 0, 0, 16]]
            table = epmesh.plan([0, 1], current=layer.table(), load=loads[1], hosts="ab", spare=1, rebalance=True)
            assert table[5] == [0, 1]
            layer.set(table)
            take_step(rank, group, rank.number, layer)

    cpu.run(2, main)


def test_a_rank_joins_a_running_group_and_is_drained_again(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        if rank.number == 0:
            rank.mesh(ranks=[0], max_ranks=4)
            group, mine = rank.group(), batch(0, 8)
            routes = group.route(mine.ids, mine.weights)
            rank.meet("serving")
            group.activate([1])
        else:
            rank.meet("serving")
            rank.mesh(max_ranks=4)
            group, mine = rank.group(), batch(1, 0)
            routes = group.empty_routes()
        rows = routes.dispatch(mine.x)
        assert_same(routes.combine(run_experts(rows.input, routes.offsets, list(range(6)))), expected(mine))
        group.placement.set(epmesh.plan([0, 1], experts=EXPERTS))
        take_step(rank, group, rank.number)
        group.barrier()
        group.mask([1 - rank.number])
        rank.meet("masked")
        if rank.number == 0:
            assert group.mesh.peers() == [1]
            group.mesh.disconnect([1])
            assert group.mesh.peers() == []
        group.placement.set([[rank.number]] * EXPERTS)
        take_step(rank, group, rank.number)
        rank.meet("alone")

    cpu.run(2, main)


def test_members_move_weights_and_go_on_through_a_join_a_death_and_a_departure(cpu: Job) -> None:
    def main(rank: Rank) -> tuple[int, int, int]:
        gains: dict[tuple[int, int], Tensor] = {}
        loaded, repeated = [], 0

        def load(layer: int, expert: int) -> None:
            loaded.append(expert)
            gains[layer, expert] = torch.tensor([gain(expert)])

        def keep(layer: int, experts: list[int]) -> None:
            for key in [key for key in gains if key[0] == layer and key[1] not in experts]:
                del gains[key]

        def weights(layer: int, expert: int) -> list[Tensor]:
            held = gains.setdefault((layer, expert), torch.zeros(1))
            if not held.any():
                return [held]
            copy = torch.from_numpy(memory := held.numpy().copy())  # to be sent, and which only the package keeps
            weakref.finalize(copy.untyped_storage(), memory.fill, 0)
            return [copy]

        if rank.number == 2:
            rank.store.wait(["serving"])
        mesh = rank.mesh(ranks=[rank.number], max_ranks=3)
        settings: dict[str, Any] = {
            **SHAPE,
            "members": [0, 1],
            "max_local_experts": EXPERTS,
            "layers": 2,
            "min_replicas": 2,
        }
        member = epmesh.Member(
            mesh,
            load=load,
            keep=keep,
            endpoint=epmesh.Endpoint(mesh),
            weights=weights,
            **settings,
        )
        assert member.latest.joined and member.latest.value == (b"state" if rank.number == 2 else b"")
        rank.store.set("serving", "yes")
        whole_rounds = 0
        while not member.latest.left:
            mine, results = batch(member.latest.round + rank.number, 8), []
            whole_rounds += len(member.active()) == 3
            if rank.number == 0 and whole_rounds == 3:
                rank.die()
            try:
                for layer, placement in enumerate(member.placements):
                    step = member.dispatch(*mine, placement=placement, tag=layer)
                    held = torch.cat([gains[layer, expert] for expert in placement.local()])
                    results.append(step.combine((step.input * held.repeat_interleave(step.counts)[:, None]).bfloat16()))
            except epmesh.PartialError:
                pass
            if member.sync(
                b"state", rebalance=whole_rounds == 1, leave=member.active() == [1, 2] and repeated > 0
            ).committed:
                assert_same(torch.stack(results), expected(mine).expand(2, 8, HIDDEN))
            else:
                repeated += 1
        return len(loaded), repeated, member.latest.round

    _, founder, joiner = cpu.run(3, main, {0: signal.SIGKILL})
    assert joiner[0] == 0 < founder[0], "the joiner's weights came from its peers"
    assert joiner[1] >= 1 and joiner[2] == founder[2]


def test_a_callbacks_exception_reaches_the_caller(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        def load(layer: int, expert: int) -> None:
            raise FileNotFoundError("no checkpoint")

        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            epmesh.Member(rank.mesh(), load=load, keep=lambda *_: None, max_local_experts=EXPERTS, **SHAPE)

    cpu.run(1, main)
