"""Devices, streams and events. All work runs on the caller's current stream, so an event only marks a place in that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from typing_extensions import Self


def uses_gpu() -> bool:
    """Returns whether this process has begun to use a GPU. Asking does not begin that."""
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized())


def device_of(tensor: Tensor) -> torch.device:
    return tensor.device


def current_device() -> torch.device:
    """Returns the GPU that this process uses, or the CPU if it has not begun to use one."""
    return torch.device("cuda", torch.cuda.current_device()) if uses_gpu() else torch.device("cpu")


def capturing() -> bool:
    return uses_gpu() and torch.cuda.is_current_stream_capturing()


def synchronize() -> None:
    if uses_gpu():
        torch.cuda.synchronize()


class EventHandle:
    """The work that is on the current stream so far. On a CPU that is done already."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if uses_gpu() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """An event, or none, and tensors to keep alive with it. A `with` block waits for the event at its end."""

    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[Tensor, ...] | None = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Makes the current stream wait for the event, which `release_handle` then drops."""
        if self.event is not None:
            self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> Self:
        """Sets `release_handle` for the next `with` block."""
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait(self._release_on_exit)
        self._release_on_exit = False


def wait_for(previous: EventOverlap | None) -> None:
    if previous is not None:
        previous.current_stream_wait()


def finished(async_finish: bool) -> EventOverlap:
    """Returns what a call gives as its event."""
    return EventOverlap(EventHandle() if async_finish else None)
