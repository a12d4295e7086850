"""The thread that takes a model's steps, whether or not this rank has a batch.

A round is one layer. The ranks gather which layer each is waiting for, and serve the earliest, so those that are
behind catch up and then share their steps with the others. A round that a failure spoils is taken again, and the model
never sees it.
"""

import queue
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from .._errors import BadInputError, ClosedError, PartialError
from .._member import Member
from .._routes import needs_gradient
from ._experts import Experts

# What a rank says in place of a layer.
_IDLE, _FINISHED = -1, -2

# The seconds for which a rank lets the others wait for its next request: within a forward pass, between two,
# and at most once all have been idle for a while.
_WITHIN_PASS, _BETWEEN_PASSES, _WHEN_IDLE = 0.05, 0.005, 0.05

_MOST_TOKENS = 65536  # that the library routes at once


@dataclass
class _Request:
    layer: int
    x: Tensor
    ids: Tensor
    weights: Tensor
    y: "Future[Tensor]" = field(default_factory=Future)


class Server(threading.Thread):
    """It is no daemon, so a process that has finished serves on until the others have."""

    def __init__(
        self, member: Member, layers: list[Experts], top_k: int, hidden: int, dtype: torch.dtype, owns_mesh: bool
    ) -> None:
        super().__init__(name="epmesh experts", daemon=False)
        self.layers, self._member, self._owns_mesh = layers, member, owns_mesh
        self._device = member._state.device
        empty = self._device.empty
        self._nothing = _Request(
            _IDLE, empty((0, hidden), dtype), empty((0, top_k), torch.int64), empty((0, top_k), torch.float32)
        )
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._request: _Request | None = None
        self._lock = threading.Lock()
        self._finished = self._ended = False
        self._failure: BaseException | None = None

    def finish(self) -> None:
        self._finished = True

    def forward(self, layer: int, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes the place of the forward method of a module of experts."""
        if needs_gradient(hidden_states, top_k_weights):
            raise BadInputError(
                "epmesh: this model is for inference, but its input requires a gradient: use torch.no_grad()"
            )
        nothing = self._nothing
        x = hidden_states.reshape(-1, hidden_states.shape[-1]).to(nothing.x.dtype)
        ids, weights = (slots.reshape(-1, slots.shape[-1]) for slots in (top_k_index.long(), top_k_weights.float()))
        if (spare := nothing.ids.shape[1] - ids.shape[1]) > 0:
            ids, weights = functional.pad(ids, (0, spare), value=-1), functional.pad(weights, (0, spare))
        if x.device != nothing.x.device or x.shape != (len(ids), nothing.x.shape[1]):
            raise BadInputError(
                f"epmesh: the experts got {list(x.shape)} on {x.device}, "
                f"but must get {[len(ids), nothing.x.shape[1]]} on {nothing.x.device}"
            )
        self._device.synchronize()  # the thread has another stream
        parts = zip(*(torch.split(tensor, _MOST_TOKENS) for tensor in (x, ids, weights)), strict=True)
        results = [self._submit(_Request(layer, *part)) for part in parts]
        y = torch.cat(results)
        self._device.synchronize()  # before the results' memory goes back to the thread's stream
        return y.to(hidden_states.dtype).view(hidden_states.shape)

    def _submit(self, request: _Request) -> Tensor:
        with self._lock:
            if self._ended or not self.is_alive():
                raise self._closed()
            self._requests.put(request)
        return request.y.result()

    def _closed(self) -> ClosedError:
        error = ClosedError(f"epmesh: this rank no longer serves the model: {self._failure or 'it has been closed'}")
        error.__cause__ = self._failure
        return error

    def run(self) -> None:
        try:
            with torch.no_grad():
                self._serve()
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._member.close()
            if self._owns_mesh:
                self._member.mesh.close()
            with self._lock:
                self._ended = True
            while (request := self._request or self._next(0)) is not None:
                request.y.set_exception(self._closed())
                self._request = None

    def _next(self, seconds: float) -> _Request | None:
        try:
            return self._requests.get(timeout=seconds)
        except queue.Empty:
            return None

    def _serve(self) -> None:
        patience, last_busy = 0.0, time.monotonic()
        while not self._member.latest.left:
            request = self._request = self._request or self._next(patience)
            exiting = request is None and _is_exiting()
            if exiting and hasattr(sys, "last_value"):
                return  # The program has died of an exception, and the others may be waiting for it elsewhere.
            wanted = request.layer if request else _FINISHED if self._finished or exiting else _IDLE
            y, leave, patience = None, False, 0.0
            try:
                wishes = [int(wish) for wish in self._member.all_gather(b"%d" % wanted).values()]
                layer = min((wish for wish in wishes if wish >= 0), default=_IDLE)
                if layer == _IDLE:
                    leave = set(wishes) == {_FINISHED}
                    patience = min(_BETWEEN_PASSES + (time.monotonic() - last_busy) / 10, _WHEN_IDLE)
                else:
                    y = self._exchange(layer, request if request and wanted == layer else self._nothing)
                    last_busy = time.monotonic()
            except PartialError:
                pass  # The member remembers it, and sync does not commit the round.
            if self._member.sync(leave=leave).committed and request is not None and y is not None:
                self._request = None
                patience = _WITHIN_PASS if wanted + 1 < len(self.layers) else _BETWEEN_PASSES
                request.y.set_result(y)

    def _exchange(self, layer: int, request: _Request) -> Tensor | None:
        """Runs one layer for all ranks, and returns the result of the request, unless it has none."""
        member = self._member
        try:
            routes = member.route(request.ids, request.weights, placement=member.placements[layer], tag=layer)
        except BadInputError as error:
            if request is self._nothing:
                raise
            self._request = None
            request.y.set_exception(error)
            return self._exchange(layer, self._nothing)
        rows = routes.dispatch(request.x, tag=layer)
        y = routes.combine(self.layers[layer].run(rows.input, routes.counts.tolist()), tag=layer)
        return None if request is self._nothing else y


def _is_exiting() -> bool:
    """Returns whether the interpreter is waiting for no other threads than servers."""
    return not threading.main_thread().is_alive() and not any(
        thread.is_alive() and not thread.daemon and not isinstance(thread, Server) for thread in threading.enumerate()
    )
