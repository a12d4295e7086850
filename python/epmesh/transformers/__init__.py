"""Transformers models whose experts are spread over the ranks of a job.

model = epmesh.transformers.from_pretrained(path, dtype=torch.bfloat16)
tokens = model.generate(**inputs)
"""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers

from .._errors import BadInputError
from .._member import Member
from .._mesh import Mesh
from ._checkpoint import HUB_OPTIONS, Checkpoint, load_without_experts
from ._experts import Experts
from ._server import Server

__all__ = ["close", "from_pretrained", "local_experts"]

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_servers: weakref.WeakKeyDictionary[torch.nn.Module, Server] = weakref.WeakKeyDictionary()
_serials: weakref.WeakKeyDictionary[Mesh, Iterator[int]] = weakref.WeakKeyDictionary()  # of the models on a mesh


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    peers: Mesh | dist.ProcessGroup | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str = "auto",
    replicas: int = 1,
    max_local_experts: int | None = None,
    chunk_tokens: int = 256,
    tile_rows: int | None = None,
    **options: Any,
) -> Any:
    """Returns a model for inference, of which this rank has read, and holds, only its own experts.

    All ranks call it. From then on each runs its own batches whenever it likes, while a thread serves its experts to
    the others. A process that has finished goes on serving until all have, and then exits. If a rank dies, the others
    take over its experts, from their replicas or the checkpoint, and their results stay the same.

    Args:
        path: a folder or a model's name on the Hub, with weights in safetensors files that are not quantised.
        peers: a Mesh, or a process group, by default the default one.
        device: where the model runs.
        dtype: bfloat16 or float16. With "auto" it is bfloat16 unless the checkpoint is in float16.
        replicas: how many ranks hold each expert.
        max_local_experts: the most experts of a layer that this rank may come to hold. By default it is all of them.
        chunk_tokens: the tokens of a rank that travel at once, which sizes the buffers. Batches may be longer.
        tile_rows: the rows of each matrix product in an expert: by default 8 on a CPU and 128 on a GPU. Because that
            is fixed, a token's bits do not depend on what other ranks send. 0 takes all rows at once, which is faster.
        options: go to Transformers' from_pretrained, such as `revision` or `attn_implementation`.
    """
    if "device_map" in options:
        raise BadInputError("epmesh: a rank's model is on one device: give device in place of device_map")
    if replicas < 1 or (tile_rows or 0) < 0:
        raise BadInputError(
            f"epmesh: replicas is {replicas} and tile_rows {tile_rows}, but they must be at least 1 and 0"
        )
    hub = {name: options[name] for name in HUB_OPTIONS if name in options}
    config = options.get("config") or transformers.AutoConfig.from_pretrained(path, **hub)
    if getattr(config, "quantization_config", None) or options.get("quantization_config"):
        raise BadInputError(f"epmesh: {path} is quantised, but experts must be in bfloat16, float16 or float32")
    element = _element(options.pop("torch_dtype", dtype), config)

    # Connect first, since ranks may take very different times to load.
    mesh = peers if isinstance(peers, Mesh) else Mesh(peers, device=device)
    try:
        model, layers = load_without_experts(path, config, element, options)
        model.requires_grad_(False).to(device)
        checkpoint = Checkpoint(path, model, layers, hub)
        rows = tile_rows if tile_rows is not None else 8 if torch.device(device).type == "cpu" else 128
        experts = [Experts(layer, checkpoint, model.device, rows) for layer in layers]
        top_k = _top_k(model)
        member = Member(
            mesh,
            experts=layers[0].experts,
            top_k=top_k,
            hidden=layers[0].hidden,
            max_tokens=chunk_tokens,
            device=device,
            dtype=element,
            stream_only=True,
            max_local_experts=max_local_experts or layers[0].experts,
            layers=len(layers),
            min_replicas=replicas,
            load=lambda layer, expert: experts[layer].load(expert),
            keep=lambda layer, held: experts[layer].keep(held),
            name=f"transformers-{next(_serials.setdefault(mesh, itertools.count()))}",
        )
    except BaseException:
        if mesh is not peers:
            mesh.close()
        raise

    server = _servers[model] = Server(member, experts, top_k, layers[0].hidden, element, owns_mesh=mesh is not peers)
    uncompiled: Any = torch.compiler.disable
    for number, layer in enumerate(layers):
        layer.module.forward = uncompiled(functools.partial(server.forward, number))
    model.save_pretrained = _refuse_to_save
    weakref.finalize(model.base_model, server.finish)
    server.start()
    return model


def local_experts(model: torch.nn.Module) -> list[list[int]]:
    """Returns the experts that this rank now holds of each MoE layer, in the order of their weights."""
    return [list(layer.held) for layer in _server_of(model).layers]


def close(model: torch.nn.Module) -> None:
    """Says that this rank has finished with the model, and returns when all have. Exiting does the same."""
    server = _server_of(model)
    server.finish()
    server.join()


def _server_of(model: torch.nn.Module) -> Server:
    if model not in _servers:
        raise BadInputError(f"epmesh: this {type(model).__name__} is not from epmesh.transformers.from_pretrained")
    return _servers[model]


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise BadInputError("epmesh: this rank has only some of the experts, so it cannot save the model")


def _element(dtype: torch.dtype | str, config: Any) -> torch.dtype:
    if dtype == "auto":
        return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    for element in torch.bfloat16, torch.float16:
        if dtype in (element, str(element).removeprefix("torch.")):
            return element
    raise BadInputError(f"epmesh: dtype is {dtype} but must be torch.bfloat16, torch.float16 or 'auto'")


def _top_k(model: Any) -> int:
    config = model.config.get_text_config()
    found = [getattr(config, name, None) for name in _TOP_K_NAMES]
    found += [getattr(module, "top_k", None) for module in model.modules()]
    if top_k := next((k for k in found if isinstance(k, int) and k > 0), 0):
        return top_k
    raise BadInputError(f"epmesh: the config of {type(model).__name__} has none of {', '.join(_TOP_K_NAMES)}")
