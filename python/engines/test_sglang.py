"""SGLang's DeepEP dispatcher, with both modes on one buffer, and its NIXL EP one. The experts are stand-ins."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Job, Rank
from reference import EXPERTS, HIDDEN, TOP_K, assert_near, batch, expected, gain, run_per_token
from sglang.srt.distributed.utils import set_global_tcp_store
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher import deepep, nixl
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import DeepEPMode
from sglang.srt.runtime_context import get_context


def batched_outputs(got: Any, local: list[int]) -> torch.Tensor:
    rows = got.hidden_states.float() * got.hidden_states_scale.repeat_interleave(128, -1)[..., :HIDDEN]
    outputs = torch.full_like(rows, torch.nan, dtype=torch.bfloat16)
    for at, count in enumerate(got.masked_m):
        outputs[at, :count] = rows[at, :count] * gain(local[at])
    return outputs


@pytest.mark.parametrize("hook", [False, True])
def test_deepep_prefill_and_decode_take_turns(cpu: Job, hook: bool) -> None:
    def main(rank: Rank) -> None:
        rank.init_process_group()
        local = [3 * rank.number + at for at in range(3)]
        get_context().override_server_args().install()
        dispatcher = deepep.DeepEPDispatcher(
            dist.group.WORLD, TOP_K, True, EXPERTS, 3, HIDDEN, torch.bfloat16, DeepEPMode.AUTO, True, hook
        )
        # In normal mode SGLang would quantise with a GPU kernel of its own. In low-latency mode the buffer does it.
        dispatcher.set_quant_config({"normal_dispatcher_output_dtype": "bf16"})
        for seed, (prefill, tokens) in enumerate([(True, [600, 2]), (False, [8, 0]), (True, [0, 5]), (False, [1, 7])]):
            of = batch(seed + 10 * rank.number, tokens[rank.number])
            set_is_extend_in_batch(prefill)
            got = dispatcher.dispatch(of.x, StandardTopKOutput(of.weights, of.ids.int(), None))
            if prefill:
                assert all(count % 128 == 0 for count in got.num_recv_tokens_per_expert)
                outputs = run_per_token(got.hidden_states, got.topk_ids, got.topk_weights, local)
            else:
                outputs = batched_outputs(got, local)
            y = dispatcher.combine((outputs, got.topk_ids, got.topk_weights))
            assert_near(y, expected(of), 0.01 if prefill else 0.04)

    # SGLang reads the GPU's size for a warning, and has normal mode only for experts that are DeepGEMM's.
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(multi_processor_count=20)),
        mock.patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
    ):
        cpu.run(2, main)


@pytest.mark.parametrize("hook", [False, True])
def test_nixl_ep_decodes(cpu: Job, hook: bool) -> None:
    def main(rank: Rank) -> None:
        rank.init_process_group()
        get_context().override_server_args().install()
        set_global_tcp_store(rank.store)
        set_is_extend_in_batch(False)
        dispatcher = nixl.NixlEPDispatcher(
            dist.group.WORLD, TOP_K, True, EXPERTS, 3, HIDDEN, torch.bfloat16, return_recv_hook=hook
        )
        for seed, tokens in enumerate([[8, 0], [1, 7]]):
            of = batch(seed + 10 * rank.number, tokens[rank.number])
            got = dispatcher.dispatch(of.x, StandardTopKOutput(of.weights, of.ids.int(), None))
            outputs = batched_outputs(got, [3 * rank.number + at for at in range(3)])
            assert_near(dispatcher.combine((outputs, got.topk_ids, got.topk_weights)), expected(of), 0.04)

    cpu.run(2, main)
