"""Tensors over memory that is not PyTorch's, on any device. The CUDA array interface would need NumPy."""

import ctypes
import weakref
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ._library import not_at_exit

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_UNSIGNED = 1
_CAPSULE_NAME = b"dltensor"  # which a capsule does not copy

_libc = ctypes.CDLL(None)
_calloc = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_size_t)(("calloc", _libc))
_FREE = ctypes.cast(_libc.free, c_void_p).value
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class _Managed(ctypes.Structure):
    """A DLManagedTensor, followed by the one entry of its shape."""

    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16), ("shape", c_void_p), ("strides", c_void_p),
        ("byte_offset", c_uint64), ("manager_ctx", c_void_p), ("deleter", c_void_p), ("length", c_int64),
    )  # fmt: skip


def borrow_bytes(address: int, size: int, device: torch.device, owner: object) -> Tensor:
    """Returns a flat uint8 tensor. It and all its views keep the owner alive."""
    # The deleter is not in Python, because PyTorch may call it on any thread, and after the interpreter has gone.
    at = _calloc(1, ctypes.sizeof(_Managed))
    if not at:
        raise MemoryError
    managed = _Managed.from_address(at)
    managed.data, managed.device_type, managed.device_id = address, _DEVICE_TYPES[device.type], device.index or 0
    managed.code, managed.bits, managed.lanes = _UNSIGNED, 8, 1
    managed.ndim, managed.shape, managed.length = 1, at + _Managed.length.offset, size
    managed.deleter = _FREE
    tensor = from_dlpack(_new_capsule(at, _CAPSULE_NAME, None))
    not_at_exit(weakref.finalize(tensor.untyped_storage(), lambda _: None, owner))
    return tensor
