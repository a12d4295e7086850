"""The timers of DeepEP's tests. Times are in seconds: by events on a GPU, and by the clock on a CPU."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from _epmesh_compat import streams

from ..buffer import Buffer

_MORE_THAN_L2_BYTES = 256 << 20


class _Timer:
    """Times the calls of functions that it has wrapped."""

    def __init__(self) -> None:
        self._spans: list[tuple[Any, Any]] = []

    @staticmethod
    def _now() -> Any:
        if not streams.uses_gpu():
            return time.perf_counter()
        cuda: Any = torch.cuda
        return cuda.current_stream().record_event(cuda.Event(enable_timing=True))

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **options: Any) -> Any:
            start = self._now()
            result = function(*args, **options)
            self._spans.append((start, self._now()))
            return result

        return timed

    def wrap_with_hook(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a buffer's call. If that returns a hook, the hook is timed too."""

        def timed(*args: Any, **options: Any) -> Any:
            *results, last = self.wrap(call)(*args, **options)
            return *results, last if last is None or isinstance(last, streams.EventOverlap) else self.wrap(last)

        return timed

    def seconds(self) -> list[float]:
        streams.synchronize()
        return [end - start if isinstance(end, float) else start.elapsed_time(end) / 1e3 for start, end in self._spans]


def _flush_l2(wanted: bool) -> None:
    if wanted and streams.uses_gpu():
        torch.zeros(_MORE_THAN_L2_BYTES, dtype=torch.uint8, device="cuda")


def bench(
    fn: Callable[[], object],
    num_warmups: int = 50,
    num_tests: int = 50,
    post_fn: Callable[[], object] | None = None,
    flush_l2: bool = True,
) -> tuple[float, float, float]:
    """Returns the mean, least and greatest time of `fn`. `post_fn` follows each timed call."""
    for _ in range(num_warmups):
        fn()
    timer = _Timer()
    for _ in range(num_tests):
        _flush_l2(flush_l2)
        timer.wrap(fn)()
        if post_fn is not None:
            post_fn()
    times = timer.seconds()
    return statistics.fmean(times), min(times), max(times)


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    barrier_comm_profiling: bool = False,
    num_kernels_per_period: int = 1,
    barrier: Callable[[], object] | None = None,
) -> Any:
    """Returns the mean time of the buffer's "dispatch" or "combine" calls that `fn` makes, or a list for a tuple.

    DeepEP's times its kernels of those names. epmesh has others, so this times whole calls, launches included, and
    gives 0 for any other name. With `num_kernels_per_period=2` each time is a pair: the call's and its hook's.
    """
    if trace_path is not None:
        raise NotImplementedError("epmesh: trace_path is not supported: run fn under torch.profiler")
    fn()
    timers = {"dispatch": _Timer(), "combine": _Timer()}
    with contextlib.ExitStack() as patches:
        for name, timer in timers.items():
            for call in name, f"internode_{name}", f"low_latency_{name}":
                patches.enter_context(mock.patch.object(Buffer, call, timer.wrap_with_hook(getattr(Buffer, call))))
        for _ in range(num_tests):
            _flush_l2(flush_l2)
            if barrier_comm_profiling:
                (barrier or dist.barrier)()
            fn()

    def mean_time(name: str) -> float | list[float]:
        times = timers[name].seconds() if name in timers else []
        means = [statistics.fmean(times[at::num_kernels_per_period] or [0]) for at in range(num_kernels_per_period)]
        return means[0] if num_kernels_per_period == 1 else means

    return mean_time(kernel_names) if isinstance(kernel_names, str) else [mean_time(name) for name in kernel_names]
