"""What a group shares with its steps, its routes and the custom operators."""

from __future__ import annotations

import ctypes
import itertools
import struct
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from . import _abi
from ._device import Device
from ._errors import BadInputError, ClosedError, choose
from ._library import Handle, check, hold, lib, not_at_exit

if TYPE_CHECKING:
    from ._step import EagerStep

Wire = Literal["plain", "bf16", "fp8", "fp8-pow2", "opaque"]
ScaleLayout = Literal["row-major", "column-major", "ue8m0"]

_BLOCK = 128  # the channels that share an FP8 scale
_MOST_VIEWS = 4096


class Format(NamedTuple):
    """The form in which rows travel. The sizes are for the opaque wire only."""

    wire: str
    scale_layout: str
    row_bytes: int = 0
    scale_bytes: int = 0

    def packed(self) -> bytes:
        wire, scales = choose("wire", self.wire, _abi.WIRES), choose("scale_layout", self.scale_layout, _abi.SCALES)
        return struct.pack("4q", wire, scales, self.row_bytes, self.scale_bytes)

    def has_scales(self) -> bool:
        return self.wire != "plain" and (self.wire != "opaque" or self.scale_bytes > 0)


def wire_name(wire: str, dtype: torch.dtype) -> str:
    return "plain" if wire == "bf16" and dtype == torch.bfloat16 else wire


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@dataclass(frozen=True)
class Shape:
    """The settings that decide the shapes of a group's tensors."""

    max_ranks: int
    max_local_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: torch.dtype
    format: Format
    layout: str
    alignment: int

    def format_of(self, wire: str | None, scale_layout: str | None, x: Tensor | None, scales: Tensor | None) -> Format:
        """Returns the format of one call, which has the group's wire unless it names another."""
        wire = wire_name(wire or self.format.wire, self.dtype)
        scale_layout = scale_layout or (self.format.scale_layout if wire == self.format.wire else "row-major")
        if wire != "opaque":
            return Format(wire, scale_layout)
        if x is None:
            return Format(wire, scale_layout, self.format.row_bytes, self.format.scale_bytes)
        return Format(
            wire, scale_layout, x.shape[-1], 0 if scales is None else scales.shape[-1] * scales.element_size()
        )

    def most_rows(self, tokens: int, slab_rows: int) -> list[int]:
        """Returns the first dimensions of tensors that have room enough if no rank has more than so many tokens."""
        rows, experts = self.max_ranks * tokens, self.max_local_experts
        if self.layout == "batched":
            return [experts, slab_rows or rows]
        if self.layout == "per-token":
            return [rows]
        return [round_up(rows * min(self.top_k, experts) + experts * (self.alignment - 1), self.alignment)]

    def offset_count(self) -> int:
        return 1 + (self.max_ranks if self.layout == "per-token" else self.max_local_experts)

    def slot_width(self) -> int:
        """Returns how many weights a received row has."""
        return self.top_k if self.layout == "per-token" else 1


class KeptRoutes(NamedTuple):
    handle: int
    experts: int  # that this rank had
    rows: int  # or -1 if only the GPU knows
    stream: int = 0  # that their memory was allocated on
    has_valid_tokens: bool = False


class State:
    """An open group. Its key names it to the custom operators, whose arguments cannot be objects."""

    _by_key: weakref.WeakValueDictionary[str, State] = weakref.WeakValueDictionary()
    _serials = itertools.count()

    def __init__(self, handle: Handle, device: Device, shape: Shape) -> None:
        self.handle, self.device, self.shape = handle, device, shape
        # The compiler's caches outlive the process, so the key has all that the operators' shapes depend on.
        self.key = f"{next(self._serials)} {device.torch} {shape}"
        self._by_key[self.key] = self
        self.hold: Handle | None = hold(handle.value)
        self.views: dict[bytes, tuple[Tensor, torch.Size]] = {}
        self.open_steps: set[int] = set()
        self._close = weakref.finalize(self, _close, handle, self.open_steps)
        self.traced_steps: dict[int, EagerStep] = {}
        self.routes: dict[int, KeptRoutes] = {}  # by the address of the memory
        self._routes_head = self._routes_bytes(0)
        self._routes_per_token = self._routes_bytes(1) - self._routes_head

    @classmethod
    def of(cls, key: str) -> State:
        if (state := cls._by_key.get(key)) is None:
            raise ClosedError("epmesh: the group has been closed")
        return state

    def close(self) -> None:
        self._close()
        self.hold, self.views, self.traced_steps = None, {}, {}

    def new_view(self, described: bytes) -> Tensor | None:
        """Returns a tensor of a step's, and adds it to `views`, since steps have the same few again and again."""
        views, owner = self.views, self.hold
        if owner is None:
            raise ClosedError("epmesh: the group has been closed")
        with torch.inference_mode(False):  # or later steps could not write to it outside that mode
            tensor = self.device.view(described, owner)
        if tensor is not None:
            if len(views) >= _MOST_VIEWS:
                views.clear()
            views[described] = tensor, tensor.shape
        return tensor

    def _routes_bytes(self, tokens: int) -> int:
        size = ctypes.c_int64()
        check(lib.routes_bytes(self.handle.value, tokens, ctypes.byref(size)))
        return size.value

    def routes_memory(self, tokens: int) -> Tensor:
        """Returns memory for the routes of so many tokens, which in compiled code may be a symbol."""
        return self.device.empty((self._routes_head + tokens * self._routes_per_token,), torch.uint8)

    def keep_routes(
        self, memory: Tensor, routes: _abi.Routes, stream: int, has_valid_tokens: bool, owner: Handle | None = None
    ) -> tuple[Tensor, Tensor]:
        """Makes routes last as long as their memory, by which they are then known. Returns their counts and offsets."""
        address = memory.data_ptr()
        entry = KeptRoutes(routes.handle, routes.counts.shape[0], routes.rows, stream, has_valid_tokens)
        self.routes[address] = entry
        storage, owner = memory.untyped_storage(), owner or Handle(routes.handle)
        not_at_exit(weakref.finalize(storage, _forget_routes, self.routes, address, entry, owner))
        words = memory.view(torch.int32)
        counts, offsets = (
            words[((part.data or address) - address) // 4 :][: part.shape[0]]
            for part in (routes.counts, routes.offsets)
        )
        return counts, offsets

    def find_routes(self, memory: Tensor | None) -> KeptRoutes:
        """Returns the routes for a call on the current stream."""
        if memory is None:
            return KeptRoutes(0, self.shape.max_local_experts, 0)
        if (entry := self.routes.get(memory.data_ptr())) is None:
            raise BadInputError("epmesh: the memory of the routes has been moved: it must stay where it is")
        if entry.stream != self.device.stream():
            self.device.record_stream(memory)
        return entry

    def allocate(self, rows: list[int], form: Format, hidden: int, weights: bool) -> list[Tensor]:
        """Returns tensors for received rows, their scales as they lie in memory, sources, experts and weights.

        Those that there are none of have no elements, because an operator cannot return None.
        """
        shape, empty = self.shape, self.device.empty
        width, dtype, scales, scale_dtype = hidden, shape.dtype, (hidden + _BLOCK - 1) // _BLOCK, torch.float32
        if form.wire == "opaque":
            width, dtype, scales, scale_dtype = form.row_bytes, torch.uint8, form.scale_bytes, torch.uint8
        elif form.wire != "plain":
            dtype = torch.float8_e4m3fn
        if form.scale_layout == "row-major":
            scale_shape = [*rows, scales]
        else:
            if form.wire == "opaque" or form.scale_layout == "ue8m0":
                scales, scale_dtype = (scales + 3) // 4, torch.int32
            scale_shape = [*rows[:-1], scales, round_up(rows[-1], 4)]
        return [
            empty([*rows, width], dtype),
            empty(scale_shape if form.has_scales() else [0], scale_dtype),
            empty([*rows, 2], torch.int32),
            empty([*rows, shape.top_k] if shape.layout == "per-token" else [0], torch.int32),
            empty([*rows, shape.slot_width()] if weights else [0], torch.float32),
        ]


def _close(group: Handle, open_steps: set[int]) -> None:
    group.close()
    for step in list(open_steps):  # each would keep the memory until its next call
        lib.discard(step)


def _forget_routes(known: dict[int, KeptRoutes], address: int, entry: KeptRoutes, handle: Handle) -> None:
    if known.get(address) == entry:
        del known[address]
    handle.close()


def scales_by_row(memory: Tensor, form: Format, rows: int) -> Tensor:
    """Returns scales that are given as they lie in memory, indexed by row and then scale."""
    return memory if form.scale_layout == "row-major" else memory.transpose(-1, -2).narrow(-2, 0, rows)
