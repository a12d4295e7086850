"""Writes the binary samples of this folder with PyTorch's and NumPy's own writers, in the layouts that engines use."""

import base64
import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

here = Path(__file__).parent

# Two steps of [layers, experts], of which layer 0 is dense.
steps = torch.tensor([[[0] * 4, [9, 1, 4, 2], [3, 3, 8, 2]], [[0] * 4, [7, 2, 5, 2], [1, 4, 9, 2]]], dtype=torch.int32)
strided = steps.permute(2, 1, 0).contiguous().permute(2, 1, 0)
torch.save({"rank": 0, "logical_count": strided, "average_utilization_rate_over_window": None}, here / "stat.pt")
np.save(here / "counts.npy", np.asfortranarray(steps.sum(0).numpy().astype(np.float32)))
np.savez_compressed(here / "counts.npz", logical_count=steps.numpy())

# Expert 0 has a second replica, which took one of its tokens.
experts = torch.tensor([[2, 0, 1, 3, 0]] * 3)
physical = steps[:, :, experts[0]]
physical[:, 1:, 1] -= 1
physical[:, 1:, 4] = 1
records = [{"forward_pass_id": i, "rank": 0, "global_physical_count": count} for i, count in enumerate(physical)]
torch.save({"records": records, "last_physical_to_logical_map": experts}, here / "per-pass.pt")

(here / "trtllm").mkdir(exist_ok=True)
(here / "trtllm/meta_info.json").write_text(json.dumps({"num_experts": 4, "num_experts_per_token": 2}))
for rank, counts in enumerate(steps.long()):
    tensors = {f"{100 + i}_{layer}": (counts[layer] + i) // 2 for i in (0, 1) for layer in (1, 2)}
    safetensors.torch.save_file(tensors, here / f"trtllm/rank{rank}.safetensors")

# Three tokens of [layers, top-k], of which layer 0 is dense.
ids = np.array([[[0, 0], [1, 3], [0, 2]], [[0, 0], [0, 3], [1, 2]], [[0, 0], [2, 255], [0, 1]]], dtype=np.uint8)
np.save(here / "ids.npy", ids)
text = base64.b64encode((here / "ids.npy").read_bytes()).decode()
(here / "vllm-base64.json").write_text(json.dumps({"choices": [{"routed_experts": text}], "usage": {"total_tokens": 4}}))
text = base64.b64encode(ids.astype(np.int32).tobytes()).decode()
info = {"prompt_tokens": 2, "completion_tokens": 2, "routed_experts": text}
(here / "sglang-base64.json").write_text(json.dumps({"text": "", "meta_info": info}))
capture = {"topk_ids": torch.tensor([[1, 3], [0, 65535]], dtype=torch.uint16), "x": torch.ones(2, 2)}
safetensors.torch.save_file(capture, here / "capture.safetensors")
