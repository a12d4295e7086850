"""A torch store as the place where ranks meet."""

import ctypes
import threading
import weakref
from typing import Any, Protocol

import torch
import torch.distributed as dist

from . import _abi
from ._errors import BadInputError
from ._library import Handle, lib, opened


class Store(Protocol):
    """The one method of torch.distributed.Store that epmesh calls."""

    def compare_set(self, key: str, expected_value: str, desired_value: str, /) -> bytes: ...


class Rendezvous:
    """Gives the library a torch store. That has no atomic delete, so an empty value stands for an absent key."""

    def __init__(self, store: Store, prefix: str, used_once: bool = False) -> None:
        # The library calls the store on threads of its own, so what the store raises is kept here.
        errors: list[Exception] = []
        self.errors = errors

        def compare_set(key: bytes, old: bytes, value: bytes) -> bytes:
            return store.compare_set(prefix + key.decode(), old.decode(), value.decode())

        def get(key: bytes, value: int, capacity: int, count: Any) -> None:
            found = compare_set(key, b"", b"")  # unlike Store.get, it does not wait for the key
            count[0] = len(found)
            if 0 < len(found) <= capacity:
                ctypes.memmove(value, found, len(found))

        def swap(key: bytes, old: Any, value: Any, swapped: Any) -> None:
            wanted = _abi.from_bytes(value.contents)
            if used_once and not wanted and key.startswith(b"rank-"):
                # A rank's record may stay when it closes. The store's host may have exited, which PyTorch would log.
                swapped[0] = True
                return
            swapped[0] = compare_set(key, _abi.from_bytes(old.contents), wanted) == wanted

        def guard(function: Any) -> Any:
            def guarded(_user: object, *args: Any) -> int:
                try:
                    function(*args)
                except Exception as error:  # noqa: BLE001
                    errors[:] = [error]
                    return 1
                return 0

            return guarded

        config = _abi.sized(_abi.StoreConfig, get=_abi.StoreGet(guard(get)), swap=_abi.StoreSwap(guard(swap)))
        self.handle = Handle(opened(lib.store_open, ctypes.byref(config)))
        self.callbacks = config


_meshes_of: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()
_meshes_lock = threading.Lock()


def of_process_group(group: "dist.ProcessGroup | None") -> tuple[Rendezvous, int, int]:
    """Returns a place for a new mesh, this rank and the number of ranks. Each rank's nth mesh meets the others' nth."""
    if group is None:
        if not dist.is_initialized():
            raise BadInputError("epmesh: there is no default process group: call torch.distributed.init_process_group")
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise BadInputError(f"epmesh: ranks meet through a ProcessGroup that has this rank or a Store, not {group!r}")
    with _meshes_lock:
        _meshes_of[group] = serial = _meshes_of.get(group, 0) + 1
    if hasattr(group, "get_group_store"):
        store = group.get_group_store()
    elif group in dist.distributed_c10d._world.pg_map:  # in PyTorch 2.7
        store = dist.distributed_c10d._get_process_group_store(group)
    else:
        raise BadInputError(f"epmesh: PyTorch {torch.__version__} hides this group's store: give that store to a Mesh")
    return Rendezvous(store, f"epmesh-{serial}/", used_once=True), group.rank(), group.size()
