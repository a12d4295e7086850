"""This rank's experts of one layer."""

import torch
from torch import Tensor
from torch.nn import functional

from ._checkpoint import Checkpoint, Layer


class Experts:
    """The module keeps its parameters' names, and their first dimension has the experts that are held."""

    def __init__(self, layer: Layer, checkpoint: Checkpoint, device: torch.device, tile_rows: int) -> None:
        self._layer, self._checkpoint, self._device, self._tile_rows = layer, checkpoint, device, tile_rows
        self._loaded: dict[int, dict[str, Tensor]] = {}
        self.held: list[int] = []

    def load(self, expert: int) -> None:
        layer = self._layer
        self._loaded[expert] = {
            field: self._checkpoint.read(f"{layer.name}.{field}", whole, expert).to(
                self._device, whole.dtype, copy=True
            )
            for field, whole in layer.parameters.items()
        }

    def keep(self, experts: list[int]) -> None:
        self._checkpoint.release()
        module = self._layer.module
        if experts != self.held or not experts:
            for field, whole in self._layer.parameters.items():
                old = getattr(module, field)
                new = torch.empty(len(experts), *whole.shape[1:], dtype=whole.dtype, device=self._device)
                for at, expert in enumerate(experts):
                    new[at] = self._loaded[expert][field] if expert in self._loaded else old[self.held.index(expert)]
                setattr(module, field, torch.nn.Parameter(new, requires_grad=False))
        self.held, self._loaded = experts, {}

    def _project(self, rows: Tensor, field: str, at: int) -> Tensor:
        module = self._layer.module
        weight = getattr(module, field)[at]
        bias = getattr(module, f"{field}_bias")[at] if module.has_bias else None
        return functional.linear(rows, weight.T if module.is_transposed else weight, bias)

    def _apply(self, rows: Tensor, at: int) -> Tensor:
        module = self._layer.module
        if module.has_gate:
            inner = module._apply_gate(self._project(rows, "gate_up_proj", at))
        else:
            inner = module.act_fn(self._project(rows, "up_proj", at))
        outputs = self._project(inner, "down_proj", at)
        if getattr(module, "has_post_expert_norm", False):  # which is a module of its own, and has all experts
            outputs = module._apply_post_expert_norm(
                outputs, torch.full((len(rows),), self.held[at], device=rows.device)
            )
        return outputs

    def run(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Returns the outputs for rows that lie expert after expert."""
        outputs, start = torch.empty_like(rows), 0
        for at, count in enumerate(counts):
            end, size = start + count, self._tile_rows or count
            while start < end:
                used = min(size, end - start)
                tile = functional.pad(rows[start : start + used], (0, 0, 0, size - used))
                outputs[start : start + used] = self._apply(tile, at)[:used]
                start += used
        return outputs
