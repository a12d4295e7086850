"""Replays the conformance cases on the ranks of a process group, and compares each tensor's bits with expected.json.

usage: torchrun --nproc-per-node 3 conformance.py CASES-DIR [cuda]
"""

import hashlib
import json
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import epmesh
import torch
import torch.distributed as dist
from torch import Tensor

DTYPES = {
    "BF16": torch.bfloat16, "F32": torch.float32, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "U32": torch.uint32,
}  # fmt: skip


def read(path: Path) -> dict[str, Tensor]:
    """Reads a safetensors file, so that this script needs only what the package does."""
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    data = torch.frombuffer(bytearray(raw[start:]), dtype=torch.uint8)
    return {
        name: data[slice(*entry["data_offsets"])].clone().view(DTYPES[entry["dtype"]]).view(entry["shape"])
        for name, entry in json.loads(raw[8:start]).items()
        if name != "__metadata__"
    }


def to_bytes(tensor: Tensor) -> bytes:
    memory = bytearray(tensor.nbytes)
    if memory:
        torch.frombuffer(memory, dtype=tensor.dtype).copy_(tensor.flatten())
    return bytes(memory)


def replay(
    mesh: epmesh.Mesh,
    device: str,
    put: Callable[[Tensor], Tensor],
    get: Callable[[Any], Tensor],
    path: Path,
    **settings: Any,
) -> dict[str, str]:
    """Returns the digest of each tensor that `epbench replay` would write."""
    case = read(path)
    gains, (tokens, hidden) = case["expert_gain"], case["x"].shape
    shares = torch.arange(tokens).tensor_split(mesh.max_ranks)
    if "tokens_per_rank" in case:
        shares = torch.arange(tokens).tensor_split(case["tokens_per_rank"].cumsum(0).tolist()[: mesh.max_ranks - 1])
    starts = torch.tensor([0, *map(len, shares)]).cumsum(0)
    mine = slice(*starts[mesh.rank : mesh.rank + 2])
    shape = {"experts": len(gains), "top_k": case["topk_idx"].shape[1], "max_tokens": max(1, *map(len, shares))}

    with epmesh.Group(mesh, hidden=hidden, device=device, name=f"{path.stem} {settings}", **shape, **settings) as group:
        step = group.dispatch(*(put(case[name][mine]) for name in ("x", "topk_idx", "topk_weights")))
        local = group.placement.local()
        counts = get(step.counts)[: len(local)]
        rows = int(counts.sum())
        sources = get(step.sources)[:rows]
        got = {
            "recv_count": counts,
            "recv_x": get(step.input)[:rows],
            "recv_token": (starts[sources[:, 0]] + sources[:, 1]).int(),
        }
        values = got["recv_x"].float()
        if step.scales is not None:
            got["recv_scale"] = get(step.scales)[:rows]
            values = values * got["recv_scale"].repeat_interleave(128, dim=1)[:, :hidden]
        step.output[:rows] = put((values * gains[local].repeat_interleave(counts)[:, None]).bfloat16())
        got["combined"] = get(step.combine())
        group.check()
        parts = {name: group.all_gather(to_bytes(tensor)) for name, tensor in got.items()}
    return {name: hashlib.sha256(b"".join(by_rank.values())).hexdigest() for name, by_rank in parts.items()}


def check(mesh: epmesh.Mesh, device: str, put: Any, get: Any, path: Path, wire: str, combine: str) -> None:
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem][wire]
    want = expected["exact"] | ({"combined": expected["local"][str(mesh.max_ranks)]} if combine == "local" else {})
    assert replay(mesh, device, put, get, path, wire=wire, combine=combine) == want, (path.stem, wire, combine)


def main(cases: str, device: str = "cpu") -> None:
    if device == "cuda":
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    dist.init_process_group("gloo")
    passed = 0
    with epmesh.Mesh() as mesh:
        for path in sorted(Path(cases).glob("*.safetensors")):
            for wire in "bf16", "fp8", "fp8-pow2":
                for combine in "exact", "local":
                    check(mesh, device, lambda t: t.to(device), lambda t: t.to("cpu", copy=True), path, wire, combine)
                    passed += 1
    if dist.get_rank() == 0:
        print(f"{passed} passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
