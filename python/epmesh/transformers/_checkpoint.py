"""Reading a checkpoint: all but the experts through Transformers, and then one expert at a time."""

import copy
import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open  # type: ignore[attr-defined, unused-ignore]
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils.hub import cached_file

from .._errors import BadInputError

HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


@dataclass
class Layer:
    """A module of experts, and the parameters that it would have with all of them, on the meta device."""

    name: str
    module: Any
    parameters: dict[str, Tensor]

    @property
    def experts(self) -> int:
        return len(self.parameters["down_proj"])

    @property
    def hidden(self) -> int:
        return int(self.parameters["down_proj"].shape[2 if self.module.is_transposed else 1])


def _take_experts(model: Any) -> list[Layer]:
    """Takes the experts' parameters out of a model that has no weights yet, so that Transformers does not read them."""
    layers = []
    for name, module in model.named_modules():
        if not hasattr(module, "is_concatenated"):  # which Transformers' use_experts_implementation sets
            continue
        layers.append(Layer(name, module, dict(module.named_parameters(recurse=False))))
        for field, parameter in layers[-1].parameters.items():
            delattr(module, field)
            setattr(module, field, torch.empty(0, *parameter.shape[1:], device="cpu"))  # for the model's initialiser
    if not layers:
        raise BadInputError(f"epmesh: {type(model).__name__} has no experts that use Transformers' experts interface")
    if len(shapes := {(layer.experts, layer.hidden) for layer in layers}) > 1:
        raise BadInputError(f"epmesh: all layers must have the same experts and hidden size, but there are {shapes}")
    taken = {re.escape(f"{layer.name.partition('.')[2]}.{field}") for layer in layers for field in layer.parameters}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *taken}
    return layers


def load_without_experts(
    path: str | os.PathLike[str], config: Any, dtype: torch.dtype, options: dict[str, Any]
) -> tuple[Any, list[Layer]]:
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    kind = kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise BadInputError(f"epmesh: Transformers has no class for the architectures {config.architectures}")
    layers: list[Layer] = []

    def construct(_: type, *args: Any, **kwargs: Any) -> Any:
        model = kind(*args, **kwargs)
        layers.extend(_take_experts(model))
        return model

    # from_pretrained calls its class to make the empty model. This one returns a model of the original class.
    loader: Any = type(kind.__name__, (kind,), {"__new__": construct, "__module__": kind.__module__})
    return loader.from_pretrained(path, dtype=dtype, **options), layers


def _open_files(path: str | os.PathLike[str], hub: dict[str, Any]) -> dict[str, str]:
    """Returns the file of each tensor."""

    def find(name: str) -> Any:
        return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)

    if single := find("model.safetensors"):
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single)
    if not (index := find("model.safetensors.index.json")):
        raise BadInputError(f"epmesh: {path} has neither model.safetensors nor model.safetensors.index.json")
    names = json.loads(Path(index).read_text())["weight_map"]
    files = {name: find(name) for name in set(names.values())}
    return {key: files[name] for key, name in names.items()}


class Checkpoint:
    """Reads single experts, whether the files have a tensor for each or one for all, with Transformers' conversions."""

    def __init__(self, path: str | os.PathLike[str], model: Any, layers: list[Layer], hub: dict[str, Any]) -> None:
        self._files, self._config = _open_files(path, hub), model.config
        self._opened: dict[str, Any] = {}
        wanted = {f"{layer.name}.{field}": whole for layer in layers for field, whole in layer.parameters.items()}
        conversions = get_model_conversion_mapping(model)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converters = {pattern: entry for entry in converters for pattern in entry.source_patterns}

        # For each parameter, the checkpoint's keys by the pattern that they match, in the order of the experts.
        self._keys: dict[str, dict[str | None, list[str]]] = {name: defaultdict(list) for name in wanted}
        for key in sorted(self._files, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name in wanted:
                self._keys[name][pattern].append(key)
        for name, keys in self._keys.items():
            if not keys or any(len(found) not in (1, len(wanted[name])) for found in keys.values()):
                raise BadInputError(f"epmesh: {path} lacks some of the {len(wanted[name])} experts of {name}")

    def _slice(self, key: str) -> Any:
        path = self._files[key]
        if path not in self._opened:
            self._opened[path] = safe_open(path, "pt")
        return self._opened[path].get_slice(key)

    def release(self) -> None:
        """Unmaps the files until they are next read."""
        self._opened = {}

    def read(self, name: str, whole: Tensor, expert: int) -> Tensor:
        """Returns one expert's part of a parameter. It may be a view of the file."""
        converter, part = None, None
        for pattern, keys in self._keys[name].items():
            separate = pattern is not None and "*" in pattern and len(keys) == len(whole)
            key = keys[expert if separate else 0]
            part = self._slice(key)[...] if separate else self._slice(key)[expert : expert + 1]
            if pattern is not None:
                converter = converter or copy.deepcopy(self._converters[pattern])
                converter.add_tensor(name, key, pattern, part)
        converted: Any = part if converter is None else converter.convert(name, config=self._config)[name]
        tensor: Tensor = converted[0] if isinstance(converted, list) else converted
        if tensor.shape != (1, *whole.shape[1:]):
            raise BadInputError(
                f"epmesh: expert {expert} of {name} is {list(tensor.shape[1:])}, not {list(whole.shape[1:])}"
            )
        return tensor[0]
