import ast
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any, Self

import epmesh
import epmesh.transformers
import pytest
import torch
import transformers
from ranks import REPOSITORY, Job, Rank, torchrun
from reference import assert_near
from safetensors import safe_open  # type: ignore[attr-defined, unused-ignore]
from safetensors.torch import load_file

EXPERTS = 8
SMALL = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "num_experts_per_tok": 2, "bos_token_id": None,
    "eos_token_id": None, "pad_token_id": 0,
}  # fmt: skip
FAMILIES: dict[str, dict[str, Any]] = {
    "Qwen3Moe": {"num_experts": EXPERTS, "moe_intermediate_size": 32, "head_dim": 16},
    "Mixtral": {"num_local_experts": EXPERTS},
    "DeepseekV3": {
        "n_routed_experts": EXPERTS, "moe_intermediate_size": 32, "num_hidden_layers": 3, "first_k_dense_replace": 1,
        "n_group": 2, "topk_group": 1, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8, "v_head_dim": 16,
    },
    "GptOss": {"num_local_experts": EXPERTS, "head_dim": 16},
}  # fmt: skip
MODELS = {family: getattr(transformers, f"{family}ForCausalLM") for family in FAMILIES}  # imported before any fork


def save(family: str, folder: Path, spread: float = 0.1, **options: Any) -> Path:
    torch.manual_seed(0)
    model = MODELS[family](MODELS[family].config_class(**{**SMALL, **FAMILIES[family], "initializer_range": spread}))
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.bfloat16().save_pretrained(folder / family, **options)
    return folder / family


def prompt(rank: int) -> torch.Tensor:
    return torch.randint(1, 64, (1 + rank % 2, 5 + 9 * rank), generator=torch.Generator().manual_seed(rank))


def generate(model: Any, ids: torch.Tensor, tokens: int) -> Any:
    ids = ids.to(model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False).tolist()


def experts_of(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_with_their_own_batches_and_experts_match_one_process(hardware: Job, tmp_path: Path, family: str) -> None:
    path = save(family, tmp_path, max_shard_size="100KB" if family == "Mixtral" else "1GB")

    def main(rank: Rank) -> list[list[int]]:
        rank.init_process_group()
        model = epmesh.transformers.from_pretrained(path, dtype=torch.bfloat16, device=rank.device, chunk_tokens=8)
        whole = MODELS[family].from_pretrained(path, dtype=torch.bfloat16).to(rank.device).requires_grad_(False)
        held = epmesh.transformers.local_experts(model)
        assert type(model) is type(whole) and model.state_dict().keys() == whole.state_dict().keys()

        # A router's choice can turn on one rounding, so the whole model is given our choices.
        calls: list[Any] = []
        for ours, theirs, experts in zip(experts_of(model), experts_of(whole), held, strict=True):
            for name, parameter in theirs.named_parameters(recurse=False):
                assert torch.equal(getattr(ours, name), parameter[experts])
            ours.register_forward_hook(lambda _, inputs, y, theirs=theirs: calls.append((theirs, inputs, y)))
            theirs.register_forward_pre_hook(lambda _, inputs: (inputs[0], *calls.pop(0)[1][1:]))
        ids = prompt(rank.number).to(rank.device)
        assert_near(model(ids).logits, whole(ids).logits, 0.02)

        tokens = (1, 7, 3)[rank.number]
        generate(model, ids, tokens)
        assert len(calls) == 2 * tokens
        for theirs, inputs, y in calls:
            assert_near(y, theirs.forward(*inputs))
        return held

    for layer in zip(*hardware.run(3, main), strict=True):
        assert sorted(expert for held in layer for expert in held) == list(range(EXPERTS)) and max(map(len, layer)) == 3


def test_a_rank_reads_only_its_own_experts_and_serves_them_while_it_waits_elsewhere(
    cpu: Job, monkeypatch: pytest.MonkeyPatch
) -> None:
    path = REPOSITORY / "examples/moe/testdata/qwen3-moe"
    read: list[str] = []

    class Watched:
        """A file that notes which of its tensors are read, whether by Transformers or by epmesh."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.file = safe_open(*args, **kwargs)
            self.keys, self.metadata = self.file.keys, self.file.metadata

        def get_slice(self, key: str) -> Any:
            part = self.file.get_slice(key)

            class Part:
                get_shape, get_dtype = part.get_shape, part.get_dtype

                def __getitem__(self, index: Any) -> Any:
                    read.append(key)
                    return part[index]

            return Part()

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *exception: object) -> None:
            pass

    monkeypatch.setattr("transformers.modeling_utils.safe_open", Watched)
    monkeypatch.setattr("epmesh.transformers._checkpoint.safe_open", Watched)

    def main(rank: Rank) -> None:
        rank.init_process_group()
        model = epmesh.transformers.from_pretrained(path)
        experts = {int(found[1]) for key in read if (found := re.search(r"experts\.(\d+)", key))}
        assert "lm_head.weight" in read and len(experts) == 8
        assert [sorted(experts)] == epmesh.transformers.local_experts(model)
        if rank.number == 1:
            io = load_file(path / "io.safetensors")
            assert_near(model.model.layers[0].mlp(io["x"][None])[0], io["y"], 0.05)
        torch.distributed.barrier()
        epmesh.transformers.close(model)
        with pytest.raises(epmesh.ClosedError):
            model(torch.ones(1, 1, dtype=torch.long))

    cpu.run(2, main)


def test_a_survivor_reads_the_experts_that_had_no_replica(cpu: Job, tmp_path: Path) -> None:
    path = save("GptOss", tmp_path)

    def main(rank: Rank) -> None:
        model = epmesh.transformers.from_pretrained(path, peers=rank.mesh())
        before = model(prompt(1)).logits
        rank.meet("healthy")
        if rank.number == 1:
            rank.die()
        assert torch.equal(model(prompt(1)).logits, before)
        assert epmesh.transformers.local_experts(model) == [list(range(EXPERTS))] * 2

    cpu.run(2, main, {1: signal.SIGKILL})


def test_a_rank_that_dies_of_an_exception_exits_without_waiting_for_the_others(cpu: Job, tmp_path: Path) -> None:
    path = save("Mixtral", tmp_path)

    def main(rank: Rank) -> None:
        model = epmesh.transformers.from_pretrained(path, peers=rank.mesh())
        if rank.number == 1:
            sys.last_value = RuntimeError()  # as the interpreter does once it has printed a traceback
            return
        while len(epmesh.transformers.local_experts(model)[-1]) < EXPERTS:
            time.sleep(0.01)
        assert model(prompt(0)).logits.isfinite().all()

    cpu.run(2, main)


def test_what_cannot_work_is_refused(cpu: Job, tmp_path: Path) -> None:
    path = save("Qwen3Moe", tmp_path)
    transformers.Qwen3MoeForCausalLM(MODELS["Qwen3Moe"].config_class(**SMALL, mlp_only_layers=[0, 1])).save_pretrained(
        tmp_path / "dense"
    )

    def main(rank: Rank) -> None:
        refusals: list[tuple[Path, dict[str, Any], str]] = [
            (path, {"dtype": torch.float32}, "float32.*bfloat16"),
            (path, {"device_map": "auto"}, "give device"),
            (path, {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
            (tmp_path / "dense", {}, "has no experts"),
        ]
        for folder, options, message in refusals:
            with pytest.raises(epmesh.BadInputError, match=message):
                epmesh.transformers.from_pretrained(folder, peers=rank.mesh(), **options)
        model = epmesh.transformers.from_pretrained(path, peers=rank.mesh())
        with pytest.raises(epmesh.BadInputError, match="only some of the experts"):
            model.save_pretrained(tmp_path / "again")
        with pytest.raises(epmesh.BadInputError, match="for inference"):
            model(inputs_embeds=torch.ones(1, 2, 64, dtype=torch.bfloat16, requires_grad=True))
        with pytest.raises(epmesh.BadInputError, match="99"):
            experts_of(model)[0](torch.ones(1, 64), torch.tensor([[0, 99]]), torch.ones(1, 2))
        second = epmesh.transformers.from_pretrained(path, peers=rank.mesh())
        assert torch.equal(model(prompt(0)).logits, second(prompt(0)).logits)

    cpu.run(1, main)


def test_the_example_goes_on_with_the_same_tokens_when_a_rank_is_killed(cpu: Job, tmp_path: Path) -> None:
    path, tokens = save("Qwen3Moe", tmp_path, spread=0.5), 80

    def alone(rank: Rank) -> Any:
        model = epmesh.transformers.from_pretrained(path, peers=rank.mesh())
        return [generate(model, torch.tensor([[1, 2, last]]), tokens)[0] for last in (4, 5)]

    # The kill comes at any point of rank 1's first half, because that waits for it before the second.
    killed, paused = tmp_path / "killed", tmp_path / "paused.py"
    paused.write_text(f"""
import os, sys, time
sys.path.append({str(REPOSITORY / "examples")!r})
sys.dont_write_bytecode = True
import generate
def say(rank, text, say=generate.say):
    say(rank, text)
    while rank == 1 and text.startswith("token {tokens // 2} ") and not os.path.exists({str(killed)!r}):
        time.sleep(0.01)
generate.say = say
sys.exit(generate.main())
""")
    lines: list[str] = []
    with torchrun(3, paused, path, "--tokens", str(tokens), "--device", "cpu") as process:
        for line in process.stdout or ():
            lines.append(line)
            if line.startswith("rank 1: token 3 "):
                (victim,) = re.findall(r"rank 0: process (\d+)", "".join(lines))
                os.kill(int(victim), signal.SIGKILL)
            elif line.startswith("rank 0: killed"):
                killed.touch()
        assert process.wait() == 0
    before, _, after = "".join(lines).partition("rank 0: killed by signal 9\n")
    assert f"rank 1: token {tokens} " in after, "the kill came while rank 1 was generating"
    results = dict(re.findall(r"rank (\d): result (.*)", before + after))
    (wanted,) = cpu.run(1, alone)
    assert len(set(wanted[0])) > 20, "a model that repeats itself would hide a wrong layer"
    assert [ast.literal_eval(results[rank]) for rank in "12"] == wanted
