"""The constants, structs and calls of epmesh.h, for ctypes. A test compares them with the header."""

import contextlib
import ctypes
import operator
import struct
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int64, c_uint8, c_uint64, c_void_p
from typing import Any, TypeVar

from ._errors import BadInputError

VERSION = 1

DTYPES = {"i16": 1, "i32": 2, "i64": 3, "u32": 4, "bf16": 5, "f16": 6, "f32": 7, "e4m3": 8, "u8": 9}
STATUSES = (
    "ok", "failed", "bad_input", "bad_handle", "out_of_order", "closed", "unsupported", "forked", "callback",
    "expired", "interrupted", "partial", "gone", "timeout", "dropped", "mismatch", "masked", "abandoned",
    "agreeing", "no_quorum", "too_large", "released", "canceled",
)  # fmt: skip
TRANSPORTS = {"auto": 0, "shm": 1, "tcp": 2, "rma": 3}
DEVICES = {"cpu": 0, "cuda": 1}
WIRES = {"plain": 1, "fp8": 2, "fp8-pow2": 3, "opaque": 4}
SCALES = {"row-major": 0, "column-major": 1, "ue8m0": 2}
LAYOUTS = {"contiguous": 0, "batched": 1, "per-token": 2}
COMBINES = {"exact": 0, "local": 1}


def _fields(*groups: tuple[str, Any]) -> list[tuple[str, Any]]:
    """Each group is the names of neighbouring fields, with spaces between them, and their type."""
    return [(name, kind) for names, kind in groups for name in names.split()]


_SIZE = ("size", c_uint64)


class List(Structure):
    _fields_ = _fields(("data", POINTER(c_int64)), ("count", c_int64))


class Bytes(Structure):
    _fields_ = _fields(("data", POINTER(c_uint8)), ("count", c_int64))


class Table(Structure):
    _fields_ = _fields(("data", POINTER(c_int64)), ("rows columns", c_int64))


class Tensor(Structure):
    _fields_ = _fields(("data", c_void_p), ("dtype on_gpu dims", c_int64), ("shape strides", c_int64 * 3))


class Error(Structure):
    _fields_ = _fields(_SIZE, ("status", c_int64), ("causes", c_uint64), ("text", c_char_p), ("ranks tokens", List))


Poll = CFUNCTYPE(c_int, c_void_p)


class Wait(Structure):
    _fields_ = _fields(_SIZE, ("timeout_ns", c_int64), ("poll", Poll), ("user", c_void_p))


StoreGet = CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p, c_int64, POINTER(c_int64))
StoreSwap = CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(Bytes), POINTER(Bytes), POINTER(c_int64))


class StoreConfig(Structure):
    _fields_ = _fields(_SIZE, ("directory job", c_char_p), ("get", StoreGet), ("swap", StoreSwap), ("user", c_void_p))


class MeshConfig(Structure):
    _fields_ = _fields(
        _SIZE, ("store", c_uint64), ("rank ranks", c_int64), ("members", List),
        ("max_ranks transport workers channels", c_int64), ("net_devices secret", c_char_p), ("timeout_ns", c_int64),
        ("log", c_void_p), ("log_level", c_int64), ("user", c_void_p), ("device", c_uint64),
    )  # fmt: skip


class DeviceConfig(Structure):
    _fields_ = _fields(_SIZE, ("kind threads ordinal window multiprocessors phased", c_int64))


class Format(Structure):
    _fields_ = _fields(("wire scale_layout row_bytes scale_bytes", c_int64))


class GroupConfig(Structure):
    _fields_ = _fields(
        _SIZE, ("experts top_k hidden max_tokens", c_int64), ("device", c_uint64), ("dtype", c_int64),
        ("format", Format), ("layout alignment combine combine_wire", c_int64),
        ("max_local_experts in_flight stream_only prefer_local quorum", c_int64), ("members", List),
        ("name ways", c_char_p), ("spread_over_all", c_int64),
    )  # fmt: skip


class PeerStats(Structure):
    _fields_ = _fields(
        _SIZE, ("rank active", c_int64), ("way", c_char_p), ("waited_ns failures", c_int64), ("channel_bytes", List),
        ("reason", c_char_p),
    )  # fmt: skip


class Stats(Structure):
    _fields_ = _fields(
        _SIZE, ("steps registered_bytes", c_int64), ("expert_rows", List), ("peers", POINTER(POINTER(PeerStats))),
        ("peer_count", c_int64),
    )  # fmt: skip


class Batch(Structure):
    _fields_ = _fields(
        _SIZE, ("tokens experts weights", Tensor), ("stream", c_void_p), ("tag placement", c_uint64),
        ("scales valid_tokens keep", Tensor), ("format", Format), ("slab_rows late_weights", c_int64),
    )  # fmt: skip


class Step(Structure):
    _fields_ = _fields(
        _SIZE, ("handle", c_uint64), ("input scales output counts offsets sources experts weights", Tensor)
    )


class Result(Structure):
    _fields_ = _fields(_SIZE, ("y", Tensor), ("stream", c_void_p), ("outputs weights addend", Tensor))


class Routing(Structure):
    _fields_ = _fields(
        _SIZE, ("experts weights valid_tokens", Tensor), ("stream", c_void_p), ("tag placement", c_uint64),
        ("memory", Tensor), ("most_tokens slab_rows", c_int64),
    )  # fmt: skip


class Routes(Structure):
    _fields_ = _fields(_SIZE, ("handle", c_uint64), ("rows", c_int64), ("counts offsets", Tensor))


class Delivery(Structure):
    _fields_ = _fields(
        _SIZE, ("tokens scales weights", Tensor), ("stream", c_void_p), ("tag", c_uint64), ("hidden", c_int64),
        ("format", Format), ("input input_scales input_sources input_experts input_weights", Tensor),
    )  # fmt: skip


class Return(Structure):
    _fields_ = _fields(
        _SIZE, ("outputs y addend weights", Tensor), ("stream", c_void_p), ("tag", c_uint64),
        ("hidden wire unweighted gradients", c_int64), ("row_gradients slot_gradients", Tensor),
    )  # fmt: skip


class PlacementInfo(Structure):
    _fields_ = _fields(_SIZE, ("table", Table), ("local expert_rows load", List))


class PlanRequest(Structure):
    _fields_ = _fields(
        _SIZE, ("ranks", List), ("current", Table), ("experts", c_int64), ("load hosts", List),
        ("min_replicas spare max_local_experts rebalance", c_int64),
    )  # fmt: skip


class Gathered(Structure):
    _fields_ = _fields(_SIZE, ("ranks", List), ("values", POINTER(Bytes)))


class Agreement(Structure):
    _fields_ = _fields(_SIZE, ("ranks", List), ("failed_step repeat", c_int64))


class Buffer(Structure):
    _fields_ = _fields(("data", c_void_p), ("bytes", c_int64), ("device", c_uint64))


class EndpointConfig(Structure):
    _fields_ = _fields(_SIZE, ("devices", POINTER(c_uint64)), ("device_count staging_bytes", c_int64))


class Descriptor(Structure):
    _fields_ = _fields(("bytes", c_uint8 * 32))


class Region(Structure):
    _fields_ = _fields(_SIZE, ("handle", c_uint64), ("buffer", Buffer), ("descriptor", Descriptor))


class Block(Structure):
    _fields_ = _fields(("local", Buffer), ("remote", POINTER(Descriptor)), ("offset", c_int64))


class Transfer(Structure):
    _fields_ = _fields(
        _SIZE, ("rank", c_int64), ("blocks", POINTER(Block)), ("block_count", c_int64), ("notification", Bytes)
    )


class Notification(Structure):
    _fields_ = _fields(_SIZE, ("rank", c_int64), ("message", Bytes))


class Ring(Structure):
    _fields_ = _fields(_SIZE, ("ranks", List), ("bucket_bytes", c_int64), ("tag", c_uint64))


class NamedTensor(Structure):
    _fields_ = _fields(("name dtype", c_char_p), ("shape", List), ("buffer", Buffer))


class Piece(Structure):
    _fields_ = _fields(
        _SIZE, ("name dtype", c_char_p), ("shape", List), ("tensor_bytes offset", c_int64), ("data", Bytes)
    )


Take = CFUNCTYPE(c_int, c_void_p, POINTER(Piece), POINTER(Buffer))
Load = CFUNCTYPE(c_int, c_void_p, c_int64, c_int64)
Keep = CFUNCTYPE(c_int, c_void_p, c_int64, POINTER(List))
Weights = CFUNCTYPE(c_int, c_void_p, c_int64, c_int64, POINTER(POINTER(Buffer)), POINTER(c_int64))


class JoinConfig(Structure):
    _fields_ = _fields(
        _SIZE, ("group", POINTER(GroupConfig)), ("layers min_replicas spare", c_int64), ("host", c_char_p),
        ("stream", c_void_p), ("endpoint", c_uint64), ("load", Load), ("keep", Keep), ("weights", Weights),
        ("user", c_void_p),
    )  # fmt: skip


class SyncResult(Structure):
    _fields_ = _fields(
        _SIZE, ("round committed joined", c_int64), ("value", Bytes), ("left moved", c_int64), ("lost", Table)
    )


class SyncRequest(Structure):
    _fields_ = _fields(_SIZE, ("value", Bytes), ("rebalance leave", c_int64))


# The parameters of the calls that return a status: u for uint64_t or a handle, i for int64_t, p for a pointer.
PARAMETERS = {"u": c_uint64, "i": c_int64, "p": c_void_p}
CALLS = {
    "close": "u", "hold": "up", "store_open": "pp", "device_open": "pp",
    "mesh_connect": "ppp", "mesh_peers": "up", "mesh_disconnect": "up", "mesh_set_timeout": "ui",
    "group_open": "uppp", "group_status": "u", "group_stats": "up", "group_placement": "uip",
    "dispatch": "uppp", "combine": "upp", "send_dispatch": "upp", "receive": "uppp", "send_combine": "up",
    "abandon": "upp", "discard": "u",
    "routes_bytes": "uip", "route": "uppp", "step_routes": "up", "dispatch_along": "uupp", "combine_along": "uupp",
    "placement_open": "upp", "placement_set": "upp", "placement_describe": "up", "plan": "pp",
    "active": "up", "write_active": "upp", "mask": "up", "activate": "upp", "barrier": "up", "all_gather": "uppp",
    "agree": "upp", "join": "upppp", "sync": "uppp", "waiting": "up",
    "endpoint_open": "upp", "region_alloc": "uip", "region_register": "upp", "isend": "uiupp", "irecv": "uiupp",
    "write": "upp", "read": "upp", "request_wait": "upp", "request_done": "up", "request_cancel": "u",
    "await_notification": "uipp", "broadcast": "uppip", "receive_broadcast": "upppp",
}  # fmt: skip

S = TypeVar("S", bound=Structure)


def integer(name: str, value: Any, signed: bool = True) -> int:
    """Returns a number for a call. ctypes would cut one that is too wide down to one that may look right."""
    least = -(2**63) if signed else 0
    with contextlib.suppress(TypeError):
        if least <= (number := operator.index(value)) < least + 2**64:
            return number
    raise BadInputError(f"epmesh: {name} is {value!r}, which is no {'int64' if signed else 'uint64'}")


def sized(kind: type[S], /, **fields: Any) -> S:
    """Returns a struct that starts with its size."""
    for name, field_kind, *_ in kind._fields_:
        if name in fields and field_kind in (c_int64, c_uint64):
            fields[name] = integer(name, fields[name], field_kind is c_int64)
    return kind(size=ctypes.sizeof(kind), **fields)


def packer(kind: type[Structure]) -> Callable[..., bytes]:
    """Returns a faster way than ctypes' to fill a struct, which takes the fields after the size, in order.

    Nested structs are given as bytes, and b"" leaves one out.
    """
    codes = {c_int64: "q", c_uint64: "Q", c_void_p: "Q"}
    layout = struct.Struct("".join(codes.get(field[1]) or f"{ctypes.sizeof(field[1])}s" for field in kind._fields_))

    def pack(*values: object) -> bytes:
        try:
            return layout.pack(layout.size, *values)
        except struct.error as error:
            fields = zip(kind._fields_[1:], values, strict=True)
            numbers = ", ".join(f"{field[0]}={value!r}" for field, value in fields if not isinstance(value, bytes))
            raise BadInputError(f"epmesh: {error}, in {numbers}") from None

    return pack


def entries(values: Any) -> list[Any]:
    try:
        each = iter(values)
    except TypeError:
        raise BadInputError(f"epmesh: {values!r} is given where a list is needed") from None
    return list(each)


def to_list(values: Any) -> List:
    numbers = [integer("an entry of a list", value) for value in entries(values)]
    return List((c_int64 * len(numbers))(*numbers), len(numbers))


def from_list(values: List) -> list[int]:
    return list(values.data[: values.count])


def to_bytes(value: bytes) -> Bytes:
    try:
        value = memoryview(value).tobytes()  # an array's length is not that of its bytes
    except TypeError:
        raise BadInputError(f"epmesh: a value is {type(value).__name__} but must be bytes") from None
    return Bytes((c_uint8 * len(value)).from_buffer_copy(value), len(value))


def from_bytes(value: Bytes) -> bytes:
    return ctypes.string_at(value.data, value.count) if value.count else b""


def to_table(rows: Any) -> Table:
    rows = [entries(row) for row in entries(rows)]
    columns = max([1, *map(len, rows)])
    cells = [cell for row in rows for cell in (*row, *[-1] * (columns - len(row)))]
    return Table(to_list(cells).data, len(rows), columns)


def from_table(table: Table) -> list[list[int]]:
    cells, columns = table.data[: table.rows * table.columns], table.columns
    return [[cell for cell in cells[row * columns : (row + 1) * columns] if cell >= 0] for row in range(table.rows)]
