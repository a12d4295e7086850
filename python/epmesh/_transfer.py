"""Moving weights and KV cache."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import byref
from typing import Any

import torch
from torch import Tensor

from . import _abi, _device
from ._errors import BadInputError
from ._library import Handle, Resource, block, callback, check, hold, lib, opened, wait, wait_for
from ._mesh import Closing, Mesh

# A broadcast names types as a safetensors file does.
_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16, "I16": torch.int16,
    "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64, "I64": torch.int64, "F16": torch.float16,
    "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def _memory_of(tensors: Iterable[Tensor]) -> list[object]:
    """Returns what keeps memory alive. A tensor does not if it is given other data, as by Module.to."""
    return [tensor.untyped_storage() for tensor in tensors]


class Request(Resource):
    """A transfer that goes on in the background. It keeps its tensors, which must be left alone until it is done."""

    def __init__(self, handle: int, endpoint: Endpoint, tensors: Sequence[Tensor]) -> None:
        self._memory = _memory_of(tensors)
        self._handle = Handle(handle, self._memory, endpoint._handle)
        endpoint._keep_until_done(self)

    def wait(self, timeout: float | None = None) -> int:
        """Returns the bytes that were moved. After a TimeoutError the transfer goes on."""
        moved = ctypes.c_int64()
        check(lib.request_wait(self._handle.value, wait_for(timeout), byref(moved)))
        self._memory.clear()
        return moved.value

    def done(self) -> bool:
        """Returns whether `wait` would end at once, with or without an error."""
        done = ctypes.c_int64()
        return bool(lib.request_done(self._handle.value, byref(done)) or done.value)

    def cancel(self) -> None:
        """Asks for the transfer to end early. Unless it is too late, `wait` raises with the cause "canceled"."""
        check(lib.request_cancel(self._handle.value))


class Region(Closing):
    """Memory that peers may read and write until it is closed or collected.

    Attributes:
        tensor: the memory.
        descriptor: 32 bytes that name it to other ranks, and can travel by any means.
    """

    def __init__(self, region: _abi.Region, tensor: Tensor, endpoint: Endpoint) -> None:
        self._handle = Handle(region.handle, _memory_of([tensor]), endpoint._handle)
        self.tensor, self.descriptor = tensor, bytes(region.descriptor)


class Endpoint(Closing):
    """One rank's transfers, which share a mesh's channels with its groups. A mesh has one endpoint in its life.

    Tensors are contiguous, and travel as bytes. Those on a GPU are not ordered with streams, so a call that takes one
    first waits for the current stream.

    Args:
        mesh: the connections to use.
        devices: the GPUs whose tensors this rank sends or receives.
        staging_bytes: of the pool that all memory but that from `allocate` passes through.
    """

    def __init__(
        self, mesh: Mesh, *, devices: Iterable[torch.device | str] = (), staging_bytes: int = 32 << 20
    ) -> None:
        gpus = [device for device in map(_device.find, devices) if device.on_gpu]
        self._gpus = [(gpu, gpu.open()) for gpu in gpus]
        handles = (ctypes.c_uint64 * len(gpus))(*(handle.value for _, handle in self._gpus))
        config = _abi.sized(_abi.EndpointConfig, devices=handles, device_count=len(gpus), staging_bytes=staging_bytes)
        self._handle = Handle(opened(lib.endpoint_open, mesh._handle.value, byref(config)), mesh, self._gpus)
        self._posted: set[Request] = set()
        self._sweep_at = 0

    def _keep_until_done(self, request: Request) -> None:
        """Collecting a request cancels it, which a caller who has only dropped it does not mean."""
        if len(self._posted) >= self._sweep_at:
            self._posted.difference_update([posted for posted in list(self._posted) if posted.done()])
            self._sweep_at = 2 * len(self._posted)
        self._posted.add(request)

    def _buffers(self, tensors: Iterable[Tensor]) -> list[_abi.Buffer]:
        buffers, used = [], set()
        for tensor in tensors:
            if not _device.require("a buffer", tensor).is_contiguous():
                raise BadInputError(f"epmesh: a tensor has the strides {tensor.stride()} but must be contiguous")
            gpu, handle = next(((gpu, h.value) for gpu, h in self._gpus if gpu.has(tensor)), (None, 0))
            if gpu is not None:
                used.add(gpu)
            elif not tensor.is_cpu:
                raise BadInputError(f"epmesh: a tensor is on {tensor.device}: open the endpoint with that in devices")
            buffers.append(_abi.Buffer(tensor.data_ptr(), tensor.nbytes, handle))
        for gpu in used:
            gpu.synchronize()
        return buffers

    def _post(self, call: Any, rank: int, tag: int, tensor: Tensor) -> Request:
        rank, tag, (buffer,) = _abi.integer("rank", rank), _abi.integer("tag", tag, False), self._buffers([tensor])
        return Request(opened(call, self._handle.value, rank, tag, byref(buffer)), self, [tensor])

    def isend(self, tensor: Tensor, rank: int, *, tag: int = 0) -> Request:
        """Posts a message. The nth to a rank with a tag matches that rank's nth `irecv`, and is done once received."""
        return self._post(lib.isend, rank, tag, tensor)

    def irecv(self, tensor: Tensor, rank: int, *, tag: int = 0) -> Request:
        """Posts a tensor for a message. A shorter message fills the start of it."""
        return self._post(lib.irecv, rank, tag, tensor)

    def allocate(self, size: int) -> Region:
        """Returns a region of so many zeroed bytes on the CPU. The transport reaches it directly, so it is fastest."""
        region, size = _abi.sized(_abi.Region), _abi.integer("size", size)
        check(lib.region_alloc(self._handle.value, size, byref(region)))
        tensor = _device.find("cpu").borrow(region.buffer.data, size, torch.uint8, hold(region.handle))
        return Region(region, tensor, self)

    def register(self, tensor: Tensor) -> Region:
        """Returns a region of a tensor's memory."""
        region, (buffer,) = _abi.sized(_abi.Region), self._buffers([tensor])
        check(lib.region_register(self._handle.value, byref(buffer), byref(region)))
        return Region(region, tensor, self)

    def _move(
        self, call: Any, rank: int, blocks: Iterable[tuple[Tensor, bytes, int]], notification: bytes | None
    ) -> Request:
        blocks = list(blocks)
        tensors, descriptors = [tensor for tensor, _, _ in blocks], {}
        for descriptor in {descriptor for _, descriptor, _ in blocks}:
            if len(descriptor) != ctypes.sizeof(_abi.Descriptor):
                raise BadInputError(f"epmesh: a descriptor has {len(descriptor)} bytes, but a Region's has 32")
            descriptors[descriptor] = ctypes.pointer(_abi.Descriptor.from_buffer_copy(descriptor))
        array = (_abi.Block * len(blocks))(
            *(
                _abi.Block(buffer, descriptors[descriptor], _abi.integer("an offset", offset))
                for buffer, (_, descriptor, offset) in zip(self._buffers(tensors), blocks, strict=True)
            )
        )
        transfer = _abi.sized(_abi.Transfer, rank=rank, blocks=array, block_count=len(blocks))
        if notification is not None:
            transfer.notification = _abi.to_bytes(notification)
        return Request(opened(call, self._handle.value, byref(transfer)), self, tensors)

    def write(
        self, rank: int, blocks: Iterable[tuple[Tensor, bytes, int]], *, notification: bytes | None = None
    ) -> Request:
        """Posts copies to a rank's regions. A block is a tensor, a descriptor and an offset in bytes in that region.

        The rank gets the notification, of up to 64 KiB, once all blocks have moved.
        """
        return self._move(lib.write, rank, blocks, notification)

    def read(
        self, rank: int, blocks: Iterable[tuple[Tensor, bytes, int]], *, notification: bytes | None = None
    ) -> Request:
        """Is `write` the other way: it fills each block's tensor from the rank's region."""
        return self._move(lib.read, rank, blocks, notification)

    def wait_notification(self, rank: int | None = None, *, timeout: float | None = None) -> tuple[int, bytes]:
        """Returns the oldest notification from a rank, or from any, with the rank that sent it."""
        source = -1 if rank is None else _abi.integer("rank", rank)
        with block(_abi.Notification) as got:
            check(lib.await_notification(self._handle.value, source, wait_for(timeout), byref(got)))
            return got.contents.rank, _abi.from_bytes(got.contents.message)

    def broadcast(self, ring: Sequence[int], tensors: Mapping[str, Tensor], *, tag: int = 0) -> None:
        """Sends tensors from this rank, the ring's first, and returns when all others have taken them."""
        for name, tensor in tensors.items():
            if _device.require(name, tensor).dtype not in _DTYPE_NAMES:
                raise BadInputError(
                    f"epmesh: {name} is {tensor.dtype}, which a broadcast cannot name: view it as uint8"
                )
        named = (_abi.NamedTensor * len(tensors))(
            *(
                _abi.NamedTensor(name.encode(), _DTYPE_NAMES[tensor.dtype].encode(), _abi.to_list(tensor.shape), buffer)
                for (name, tensor), buffer in zip(tensors.items(), self._buffers(tensors.values()), strict=True)
            )
        )
        described = _abi.sized(_abi.Ring, ranks=_abi.to_list(ring), tag=tag)
        check(lib.broadcast(self._handle.value, byref(described), named, len(tensors), wait()))

    def receive_broadcast(
        self, ring: Sequence[int], into: Mapping[str, Tensor] | None = None, *, tag: int = 0
    ) -> dict[str, Tensor]:
        """Takes part in a broadcast, and returns its tensors. Those that `into` has are filled in place."""
        received: dict[str, Tensor] = {}

        def take(piece: Any, buffer: Any) -> None:
            name, shape = piece.contents.name.decode(), _abi.from_list(piece.contents.shape)
            if name not in received:
                dtype = _DTYPES[piece.contents.dtype.decode()]
                tensor = into[name] if into and name in into else torch.empty(shape, dtype=dtype, device="cpu")
                if (tensor.dtype, list(tensor.shape)) != (dtype, shape):
                    raise BadInputError(
                        f"epmesh: {name} arrives as {dtype} {shape} but into has {tensor.dtype} {list(tensor.shape)}"
                    )
                received[name] = tensor
            (buffer[0],) = self._buffers([received[name]])

        described = _abi.sized(_abi.Ring, ranks=_abi.to_list(ring), tag=tag)
        check(lib.receive_broadcast(self._handle.value, byref(described), callback(_abi.Take, take), None, wait()))
        return received


def weights_callback(endpoint: Endpoint, weights: Callable[[int, int], Sequence[Tensor]], in_use: list[object]) -> Any:
    """Returns a join's callback for the memory of an expert, which adds that to a list."""

    def give(layer: int, expert: int, buffers: Any, count: Any) -> None:
        tensors = list(weights(layer, expert))
        array = (_abi.Buffer * len(tensors))(*endpoint._buffers(tensors))
        in_use.extend([array, *_memory_of(tensors)])
        buffers[0], count[0] = array, len(tensors)

    return callback(_abi.Weights, give)
