"""`vllm serve` on two data-parallel CPU ranks, over HTTP. vllm_plugin.py has the stand-ins for its kernels."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

PROMPTS = [[5, 17, 200, 3], [99], [8, 8, 41, 130, 77, 2, 250, 19, 64], [1, 2, 3]]
NEW_TOKENS, START_SECONDS = 8, 900


def random_model() -> Any:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256, hidden_size=2048, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, head_dim=32,
        num_experts=6, num_experts_per_tok=3, moe_intermediate_size=32, norm_topk_prob=True, max_position_embeddings=64,
    )  # fmt: skip
    model = Qwen3MoeForCausalLM(config).requires_grad_(False)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj *= 16  # so that the experts decide the tokens
        layer.mlp.gate.weight *= 2  # so that a slot which rounding can change has little weight
    return model.bfloat16().eval()


@contextlib.contextmanager
def server(folder: Path, backend: str) -> Iterator[str]:
    """Serves the model in a folder, and gives the address."""
    plugin = folder / "plugins" / "standins-1.dist-info"
    plugin.mkdir(parents=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: standins\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.general_plugins]\nstandins = engines.vllm_plugin:register\n")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    options = (
        f"--host 127.0.0.1 --port {address[1]} --served-model-name random --skip-tokenizer-init --enforce-eager "
        f"--data-parallel-size 2 --enable-expert-parallel --all2all-backend {backend} --api-server-count 1 "
        "--max-model-len 64 --max-num-seqs 4 --max-num-batched-tokens 64 --kv-cache-memory-bytes 4000000 "
        "--distributed-executor-backend uni -cc.custom_ops+=none"
    )
    environment = {
        **os.environ,
        "PYTHONPATH": f"{plugin.parent}:{os.environ['PYTHONPATH']}",
        "VLLM_CPU_SIM_MULTI_NUMA": "1",  # both ranks may share a NUMA node
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or each rank has a second process
        "VLLM_CACHE_ROOT": str(folder / "cache"),
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder / "model"), *options.split()]
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while True:
                assert process.poll() is None and time.monotonic() < deadline, "the server has not started"
                with contextlib.suppress(OSError), socket.create_connection(address, 1):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def complete(url: str, rank: int, prompt: list[int]) -> list[int]:
    body = {"model": "random", "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "return_token_ids": True}
    headers = {"Content-Type": "application/json", "X-data-parallel-rank": str(rank)}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return list(json.load(response)["choices"][0]["token_ids"])


@pytest.mark.parametrize("backend", ["deepep_high_throughput", "deepep_low_latency", "nixl_ep"])
def test_the_server_gives_the_greedy_tokens_of_transformers(tmp_path: Path, backend: str) -> None:
    model = random_model()
    model.save_pretrained(tmp_path / "model")
    with server(tmp_path, backend) as url, ThreadPoolExecutor() as pool:
        answers = [complete(url, 0, PROMPTS[0])]  # while the other rank has no requests
        answers += pool.map(complete, [url] * 3, [1, 0, 1], PROMPTS[1:])

    def shortfalls() -> torch.Tensor:
        """Returns how far the logit of each of the server's tokens is below the best one's, in Transformers."""
        rows = []
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].float()
            rows.append(logits.amax(1) - logits[range(NEW_TOKENS), answer])
        return torch.cat(rows)

    # The two round differently, so a near tie may go either way. The best logits are about 2.5, and the mean is 0.
    print(f"{int((shortfalls() == 0).sum())} of {NEW_TOKENS * len(PROMPTS)} tokens are Transformers' first choice")
    assert shortfalls().max() < 0.07
    for layer in model.model.layers:
        layer.mlp.experts.down_proj[3:] = 0
    assert shortfalls().max() > 1, "the tokens do not depend on the second rank's experts"
