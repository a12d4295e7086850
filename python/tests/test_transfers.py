import gc
import weakref
from typing import Any

import epmesh
import pytest
import torch
from ranks import Job, Rank
from reference import assert_same

DATA = torch.arange(3000, dtype=torch.float32).view(3, 1000)


def test_messages_arrive_even_if_the_sender_drops_its_request_and_tensor(job: Job) -> None:
    def main(rank: Rank) -> None:
        with epmesh.Endpoint(rank.mesh(), devices=[rank.device]) as endpoint:
            if rank.number == 0:
                for row in range(3):
                    endpoint.isend(rank.put(DATA[row]), 1, tag=row)
                gc.collect()
            rank.meet("posted")
            if rank.number == 1:
                into = rank.put(torch.zeros_like(DATA))
                assert [endpoint.irecv(into[row], 0, tag=row).wait() for row in (2, 0, 1)] == [4000] * 3
                assert_same(rank.get(into), DATA)
            rank.meet("received")

    job.run(2, main)


def test_memory_is_kept_while_a_peer_can_reach_it_and_no_longer(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with epmesh.Endpoint(rank.mesh()) as endpoint:
            cache, message = DATA.clone(), DATA.clone()
            memory = [weakref.ref(tensor.untyped_storage()) for tensor in (cache, message)]
            region, request = endpoint.register(cache), endpoint.isend(message, 0)
            cache.data = message.data = torch.zeros(1)  # as Module.to does
            assert all(storage() is not None for storage in memory)
            into = torch.zeros(2, *DATA.shape)
            endpoint.irecv(into[0], 0).wait()
            endpoint.read(0, [(into[1], region.descriptor, 0)]).wait()
            assert_same(into, DATA.expand_as(into))
            request.wait()
            region.close()
            assert [storage() for storage in memory] == [None, None]

    cpu.run(1, main)


def test_a_wait_can_time_out_and_a_request_be_canceled(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        with epmesh.Endpoint(rank.mesh()) as endpoint:
            request = endpoint.irecv(torch.zeros(4), 0)
            for wait in lambda: request.wait(timeout=0), lambda: endpoint.wait_notification(timeout=0.01):
                with pytest.raises(TimeoutError):
                    wait()
            assert not request.done()
            request.cancel()
            with pytest.raises(epmesh.Error) as caught:
                request.wait()
            assert "canceled" in caught.value.causes and request.done()
            region = endpoint.register(DATA)
            refusals: list[tuple[Any, tuple[Any, ...], str]] = [
                (endpoint.isend, (DATA.T, 0), "contiguous"),
                (endpoint.isend, (DATA.to("meta"), 0), "on meta"),
                (endpoint.isend, (b"bytes", 0), "bytes but must be a tensor"),
                (endpoint.irecv, (DATA, 2**64), str(2**64)),
                (endpoint.allocate, (2**64 + 8,), str(2**64 + 8)),
                (endpoint.read, (0, [(DATA, region.descriptor, 2**64)]), str(2**64)),
                (endpoint.wait_notification, (2**64,), str(2**64)),
            ]
            for call, arguments, message in refusals:
                with pytest.raises(epmesh.BadInputError, match=message):
                    call(*arguments)

    cpu.run(1, main)


def test_blocks_are_written_to_and_read_from_regions(job: Job) -> None:
    def main(rank: Rank) -> None:
        with epmesh.Endpoint(rank.mesh(), devices=[rank.device]) as endpoint:
            if rank.number == 0:
                inbox, cache = endpoint.allocate(DATA.nbytes), endpoint.register(rank.put(DATA))
                endpoint.isend(torch.tensor(list(inbox.descriptor + cache.descriptor), dtype=torch.uint8), 1).wait()
                assert endpoint.wait_notification() == (1, b"reversed")
                assert_same(inbox.tensor.view(torch.float32).view_as(DATA), DATA.flip(0))
            else:
                descriptors, pages = torch.zeros(2, 32, dtype=torch.uint8), rank.put(torch.zeros_like(DATA))
                endpoint.irecv(descriptors, 0).wait()
                to, source = (bytes(row) for row in descriptors.tolist())
                assert endpoint.read(0, [(pages, source, 0)]).wait() == DATA.nbytes
                endpoint.write(
                    0, [(pages[at], to, 4000 * (2 - at)) for at in range(3)], notification=b"reversed"
                ).wait()
            rank.meet("done")

    job.run(2, main)


def test_a_broadcast_fills_given_tensors_and_makes_the_others(job: Job) -> None:
    def main(rank: Rank) -> None:
        tensors = {"w": DATA, "b": DATA[0].bfloat16(), "step": torch.tensor(7), "none": torch.empty(0, 3)}
        with epmesh.Endpoint(rank.mesh(), devices=[rank.device]) as endpoint:
            if rank.number == 0:
                endpoint.broadcast([0, 1], {**tensors, "w": rank.put(DATA)})
                with pytest.raises(epmesh.Error):
                    endpoint.broadcast([0, 1], tensors)
            else:
                into = {"w": rank.put(torch.zeros_like(DATA))}
                received = endpoint.receive_broadcast([0, 1], into)
                assert received["w"] is into["w"]
                torch.testing.assert_close({**received, "w": rank.get(into["w"])}, tensors, rtol=0, atol=0)
                with pytest.raises(epmesh.BadInputError, match=r"w arrives as torch.float32 \[3, 1000\]"):
                    endpoint.receive_broadcast([0, 1], {"w": torch.zeros(1000, 3)})
            rank.meet("done")

    job.run(2, main)
