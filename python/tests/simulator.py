"""Stands in for torch.cuda, so that the package's GPU path runs on the PTX simulator under a PyTorch with no CUDA.

It replaces the calls to torch.cuda in the package's class Cuda. A simulated tensor calls itself a CPU tensor, but has an address on the
simulated GPU, which the host cannot read. PyTorch's own operators run on copies.

So it shows the calls that the package makes, their streams, their shapes on a GPU and their capture. It cannot show
those calls themselves, torch.cuda.graph, the caching allocator, or that anything is asynchronous.
"""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int64, c_uint64, c_void_p
from typing import Any
from unittest import mock

import torch
from epmesh import _device, _library
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

_ARENA_BYTES = 32 << 20


class Simulator(_device.Cuda):
    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.torch = ordinal, torch.device("cpu")
        self._handle = self.open()
        self._stream = self._made("stream_create")
        self._free = self._made("alloc", c_int64(_ARENA_BYTES))  # in one piece, because a capture cannot allocate
        self._end = self._free + _ARENA_BYTES
        self._storages: set[int] = set()
        self.recorded: set[tuple[int, int]] = set()  # an address, and another stream that has used it

    def _call(self, name: str, *args: Any) -> None:
        _library.check(getattr(_library._load(), f"epmesh_sim_{name}")(c_uint64(self._handle.value), *args))

    def _made(self, name: str, *args: Any) -> int:
        made = c_void_p()
        self._call(name, *args, byref(made))
        return made.value or 0

    # The package's seam.

    def stream(self) -> int:
        return self._stream

    def synchronize(self) -> None:
        self._call("synchronize", c_void_p(self._stream))

    def record_stream(self, tensor: Tensor) -> None:
        self.recorded.add((tensor.data_ptr(), self._stream))

    def has(self, tensor: Tensor) -> bool:
        return tensor.numel() == 0 or tensor.untyped_storage().data_ptr() in self._storages

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with _disable_current_modes():
            if 0 in shape:
                return torch.empty(shape, dtype=dtype)
            address, count = self._free, math.prod(shape)
            self._free += -(-count * dtype.itemsize // 256) * 256
            assert self._free <= self._end, "the simulated GPU is out of memory"
            return torch.empty(0, dtype=dtype).set_(
                self.borrow(address, count, dtype, None).untyped_storage(), 0, shape
            )

    def borrow(self, address: int, count: int, dtype: torch.dtype, owner: object) -> Tensor:
        self._storages.add(address)
        with _disable_current_modes():
            return super().borrow(address, count, dtype, owner)

    # What the tests would ask of torch.cuda.

    def _copy(self, name: str, to: Tensor, source: Tensor) -> None:
        """Copies a whole storage."""
        addresses = (c_void_p(tensor.untyped_storage().data_ptr()) for tensor in (to, source))
        if to.numel():
            self._call(name, *addresses, c_int64(to.untyped_storage().nbytes()), c_void_p(self._stream))

    def upload(self, tensor: Tensor) -> Tensor:
        with _disable_current_modes():
            there = self.empty(tensor.shape, tensor.dtype)
            self._copy("upload", there, tensor.clone(memory_format=torch.contiguous_format))
            return there

    def download(self, tensor: Tensor) -> Tensor:
        assert self.has(tensor), "the tensor is not on the simulated GPU"
        with _disable_current_modes():
            storage = torch.UntypedStorage(tensor.untyped_storage().nbytes())
            here = torch.empty(0, dtype=tensor.dtype).set_(
                storage, tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            self._copy("download", here, tensor)
            return here

    @contextlib.contextmanager
    def other_stream(self) -> Iterator[None]:
        self.synchronize()
        first, self._stream = self._stream, self._made("stream_create")
        yield
        self.synchronize()
        self._stream = first

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        with self.other_stream():
            self._call("begin_capture", c_void_p(self._stream))
            work()
            graph = self._made("end_capture", c_void_p(self._stream))
        return lambda: self._call("graph_launch", ctypes.c_void_p(graph), c_void_p(self._stream))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with mock.patch.object(_device, "Cuda", lambda _: self), _OnCopies(self):
            yield


class _OnCopies(TorchDispatchMode):
    """Runs an operator that has simulated arguments on copies of them, and puts its results on the simulated GPU."""

    def __init__(self, gpu: Simulator) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gpu, kwargs = self._gpu, kwargs or {}
        if func.namespace == "epmesh":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def to_host(tensor: Tensor) -> Tensor:
            if not gpu.has(tensor):
                return tensor
            copy = gpu.download(tensor)
            originals[id(copy)] = tensor, copy
            return copy

        def to_gpu(result: Tensor) -> Tensor:
            if id(result) not in originals:
                return gpu.upload(result)
            original = originals[id(result)][0]  # which the operator has written in place
            gpu._copy("upload", original, result)
            return original

        args, kwargs = tree_map_only(Tensor, to_host, (args, kwargs))
        results = func(*args, **kwargs)
        simulated = any(original.numel() for original, _ in originals.values())
        return tree_map_only(Tensor, to_gpu, results) if simulated else results
