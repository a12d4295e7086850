"""Runs a function on ranks that are processes of their own."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FrameType
from typing import Any

import epmesh
import torch
import torch.distributed as dist
from reference import SHAPE, Batch
from simulator import Simulator
from torch import Tensor

REPOSITORY = Path(__file__).resolve().parents[2]
LIMIT_SECONDS = 300


def when_waiting(action: Callable[[], object]) -> None:
    """Does something in a signal handler, once the main thread is waiting within the library."""

    def handler(_: int, frame: FrameType | None) -> None:
        if frame is not None and frame.f_code.co_name == "_run_callbacks":
            action()
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.01)

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01)


def signal_when_waiting(number: int) -> None:
    when_waiting(lambda: signal.raise_signal(number))


def has_gpu() -> bool:
    return torch.cuda.device_count() > 0


class Rank:
    """What a test needs of its device. This one is the CPU."""

    on_gpu = False
    device = "cpu"

    def __init__(self, number: int, size: int, folder: Path) -> None:
        self.number, self.size, self.folder = number, size, folder
        self.store = dist.FileStore(str(folder / "store"))
        self._mesh: epmesh.Mesh | None = None
        self._groups = 0

    def mesh(self, **settings: Any) -> epmesh.Mesh:
        self._mesh = self._mesh or epmesh.Mesh(
            self.store, **{"rank": self.number, "ranks": self.size, "timeout": LIMIT_SECONDS, **settings}
        )
        return self._mesh

    def group(self, **settings: Any) -> epmesh.Group:
        self._groups += 1
        return epmesh.Group(self.mesh(), **{**SHAPE, "device": self.device, "name": str(self._groups), **settings})

    def init_process_group(self) -> None:
        dist.init_process_group("gloo", store=self.store, rank=self.number, world_size=self.size)

    def meet(self, name: str) -> None:
        """Waits for all ranks, without the library."""
        self.store.add(name, 1)
        while self.store.add(name, 0) < self.size:
            time.sleep(0.005)

    def die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True)

    def put_batch(self, batch: Batch) -> Batch:
        return Batch(*map(self.put, batch))

    def get(self, tensor: Tensor | None) -> Tensor:
        assert tensor is not None
        return tensor.detach().to("cpu", copy=True)

    def synchronize(self) -> None:
        pass

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def other_stream(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Returns what replays the work."""
        raise NotImplementedError


class CudaRank(Rank):
    on_gpu = True

    def active(self) -> contextlib.AbstractContextManager[Any]:
        self.device = f"cuda:{self.number % torch.cuda.device_count()}"
        return torch.cuda.device(self.device)

    def synchronize(self) -> None:
        torch.cuda.current_stream().synchronize()

    @contextlib.contextmanager
    def other_stream(self) -> Iterator[None]:
        self.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
            self.synchronize()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay


class SimulatedRank(Rank):
    on_gpu = True
    device = "cuda"

    def active(self) -> contextlib.AbstractContextManager[Any]:
        self.simulator = Simulator(self.number)
        return self.simulator.installed()

    def put(self, tensor: Tensor) -> Tensor:
        return self.simulator.upload(tensor)

    def get(self, tensor: Tensor | None) -> Tensor:
        assert tensor is not None
        return self.simulator.download(tensor)

    def synchronize(self) -> None:
        self.simulator.synchronize()

    def other_stream(self) -> contextlib.AbstractContextManager[Any]:
        return self.simulator.other_stream()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        return self.simulator.capture(work)


def _main(rank: Rank, function: Callable[[Rank], Any], report: Connection) -> None:
    faulthandler.dump_traceback_later(LIMIT_SECONDS - 5, file=2)
    try:
        with rank.active():
            report.send((function(rank), None))
    except BaseException:  # noqa: BLE001
        report.send((None, traceback.format_exc()))


class Job:
    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._runs = folder, 0
        self._kind = {"cpu": Rank, "cuda": CudaRank, "simulator": SimulatedRank}[device]

    def run(self, size: int, function: Callable[[Rank], Any], signals: dict[int, int] | None = None) -> list[Any]:
        """Returns each rank's result. All must exit cleanly, but for those that `signals` says are killed."""
        self._runs += 1
        folder = self._folder / f"run-{self._runs}"
        folder.mkdir()
        context = multiprocessing.get_context("fork")
        processes, waiting, results = [], {}, [None] * size
        deadline = time.monotonic() + LIMIT_SECONDS
        try:
            for number in range(size):
                receiver, sender = context.Pipe(duplex=False)
                processes.append(
                    context.Process(target=_main, args=(self._kind(number, size, folder), function, sender))
                )
                processes[-1].start()
                sender.close()
                waiting[receiver] = number
            while waiting:
                ready = wait(list(waiting), deadline - time.monotonic())
                assert ready, f"ranks {list(waiting.values())} have not finished in {LIMIT_SECONDS} s"
                for receiver in [receiver for receiver in waiting if receiver in ready]:
                    number = waiting.pop(receiver)
                    with contextlib.suppress(EOFError):
                        results[number], failure = receiver.recv()
                        assert failure is None, f"rank {number}: {failure}"
            for process in processes:
                process.join(deadline - time.monotonic())
            assert [process.exitcode for process in processes] == [-(signals or {}).get(n, 0) for n in range(size)]
        finally:
            for process in processes:
                process.kill()
                process.join()
        return results


@contextlib.contextmanager
def torchrun(ranks: int, *command: str | Path) -> Iterator["subprocess.Popen[str]"]:
    """Starts a script under torchrun, and ends whatever is left of it afterwards."""
    options = [
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    limited = [
        "timeout",
        str(LIMIT_SECONDS),
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        *map(str, command),
    ]
    with subprocess.Popen(limited, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
