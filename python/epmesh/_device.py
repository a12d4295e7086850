"""Tensors as the library sees them. All that the package asks of torch.cuda is in the class Cuda."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._dlpack import borrow_bytes
from ._errors import BadInputError, Error
from ._library import Handle, lib, opened

DTYPES = {
    dtype: _abi.DTYPES[name]
    for name, dtype in {
        "i16": torch.int16, "i32": torch.int32, "i64": torch.int64, "u32": torch.uint32, "bf16": torch.bfloat16,
        "f16": torch.float16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn, "u8": torch.uint8,
    }.items()
}  # fmt: skip
_TORCH_DTYPES = {number: dtype for dtype, number in DTYPES.items()}

TENSOR_BYTES = ctypes.sizeof(_abi.Tensor)
_UNPACK = struct.Struct("Q9q").unpack
_PACK = {dims: struct.Struct(f"Q{3 + dims}q{48 - 8 * dims}x").pack for dims in (1, 2, 3)}  # strides of 0 mean dense
_AnyBytes = ctypes.c_char * (1 << 46)  # one type for all sizes, because ctypes is slow to make one


class Device:
    """The CPU, and what all devices share."""

    on_gpu = False

    def __init__(self, device: torch.device) -> None:
        self.torch = device

    def open(self, threads: int = 0, multiprocessors: int = 0) -> Handle:
        config = _abi.sized(_abi.DeviceConfig, kind=_abi.DEVICES["cpu"], threads=threads)
        return Handle(opened(lib.device_open, ctypes.byref(config)))

    def stream(self) -> int:
        """Returns the current stream."""
        return 0

    def synchronize(self) -> None:
        """Waits for the current stream."""

    def record_stream(self, tensor: Tensor) -> None:
        """Keeps a tensor's memory from being used again before the current stream has finished with it."""

    def has(self, tensor: Tensor) -> bool:
        same: bool = tensor.device == self.torch
        return same

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(*shape, dtype=dtype, device=self.torch)  # which it parses faster than a sequence

    def borrow(self, address: int, count: int, dtype: torch.dtype, owner: object) -> Tensor:
        """Returns a flat tensor over the library's memory. It and all its views keep the owner alive."""
        memory: Any = _AnyBytes.from_address(address)
        memory.owner = owner
        return torch.frombuffer(memory, dtype=dtype, count=count)

    def view(self, described: bytes, owner: object) -> Tensor | None:
        """Returns the tensor for an epmesh_tensor of the library's, unless that is left out."""
        address, number, _, dims, *sizes = _UNPACK(described)
        if not number:
            return None
        dtype, shape, strides = _TORCH_DTYPES[number], sizes[:dims], sizes[3 : 3 + dims]
        if 0 in shape:
            return self.empty(shape, dtype)
        span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        return self.borrow(address, span, dtype, owner).as_strided(shape, strides)

    def describe(self, name: str, tensor: Tensor | None, copies: list[Tensor] | None = None) -> bytes:
        """Returns a tensor of the caller's as an epmesh_tensor. The library checks its type and shape.

        One that is only read need not be dense: give a list, which then has a dense copy for as long as it is needed.
        """
        if tensor is None:
            return b""
        try:
            if not self.has(tensor):
                raise LookupError
            if not tensor.is_contiguous():
                if copies is None:
                    raise LookupError
                tensor = tensor.contiguous()
                copies.append(tensor)
            shape = tensor.shape
            return _PACK[len(shape)](tensor.data_ptr(), DTYPES[tensor.dtype], self.on_gpu, len(shape), *shape)
        except (AttributeError, LookupError, RuntimeError):
            if (reason := self._refusal(tensor, copies is None)) is None:
                raise
            raise BadInputError(f"epmesh: {name} {reason}") from None

    def _refusal(self, tensor: object, written: bool) -> str | None:
        known = ", ".join(str(dtype).removeprefix("torch.") for dtype in DTYPES)
        if not isinstance(tensor, Tensor):
            return f"is {type(tensor).__name__} but must be a torch.Tensor"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "is sparse or nested but must be dense"
        if not self.has(tensor):
            return f"is on {tensor.device} but the group is on {self.torch}"
        if tensor.dtype not in DTYPES or tensor.dim() not in _PACK:
            return f"is {tensor.dtype} {list(tensor.shape)} but must have 1 to 3 dimensions of {known}"
        if written and not tensor.is_contiguous():
            return f"has the strides {tensor.stride()} but must be contiguous"
        return None


def require(name: str, tensor: object) -> Tensor:
    """Returns an argument that cannot be left out."""
    if not isinstance(tensor, Tensor):
        raise BadInputError(f"epmesh: {name} is {type(tensor).__name__} but must be a tensor, if need be of 0 rows")
    return tensor


class Cuda(Device):
    on_gpu = True

    def __init__(self, device: torch.device) -> None:
        if not torch.cuda.is_available():
            raise Error(f"epmesh: the device is {device} but PyTorch finds no GPU: use device='cpu'")
        current = torch.cuda.current_device()  # which also starts PyTorch's CUDA state
        self.ordinal: int = current if device.index is None else device.index
        self.torch = torch.device("cuda", self.ordinal)

    def open(self, threads: int = 0, multiprocessors: int = 0) -> Handle:
        kind = _abi.DEVICES["cuda"]
        config = _abi.sized(_abi.DeviceConfig, kind=kind, ordinal=self.ordinal, multiprocessors=multiprocessors)
        return Handle(opened(lib.device_open, ctypes.byref(config)))

    def stream(self) -> int:
        # Inductor's and Triton's launchers call the same function. torch.cuda.current_stream builds an object.
        return int(torch._C._cuda_getCurrentRawStream(self.ordinal))

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.ordinal).synchronize()

    def record_stream(self, tensor: Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self.ordinal))

    def borrow(self, address: int, count: int, dtype: torch.dtype, owner: object) -> Tensor:
        return borrow_bytes(address, count * dtype.itemsize, self.torch, owner).view(dtype)


def find(device: torch.device | str) -> Device:
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise BadInputError(f"epmesh: the device is {device!r} but must be 'cpu', 'cuda' or 'cuda:N'") from error
    if device.type == "cpu":
        return Device(torch.device("cpu"))
    if device.type == "cuda":
        return Cuda(device)
    raise BadInputError(f"epmesh: the device is {device} but must be 'cpu' or 'cuda'")
