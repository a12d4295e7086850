"""epbench --model against every family that Transformers has. The right shape comes from the model's own modules."""

import collections
import contextlib
import copy
import functools
import importlib.util
import inspect
import itertools
import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from ranks import REPOSITORY


class Shape(NamedTuple):
    hidden: int
    experts: int
    topk: int


@pytest.fixture(scope="module")
def epbench(tmp_path_factory):
    """Returns a function that gives the shape with which epbench runs a config, or its refusal."""
    directory = tmp_path_factory.mktemp("models")
    program = os.environ.get("EPBENCH") or directory / "epbench"
    if "EPBENCH" not in os.environ:
        subprocess.run(["go", "build", "-o", program, "./cmd/epbench"], cwd=REPOSITORY, check=True)
    least_work = ["--device=cpu", "--transport=inproc", "--ranks=1", "--tokens=1", "--iters=1", "--warmup=0", "--json"]

    def read(config):
        config.to_json_file(directory / "config.json")
        command = [program, "run", "--model", directory, *least_work]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        if done.returncode == 2:
            return done.stderr
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        return Shape(*(report[name] for name in Shape._fields))

    return read


@pytest.fixture(scope="module")
def configs():
    """The default config of every family that has one."""
    found = {}
    for family, kind in transformers.CONFIG_MAPPING.items():
        with contextlib.suppress(Exception):  # Some join other models, and must be told which.
            found[family] = kind()
    assert len(found) > 0.95 * len(transformers.CONFIG_MAPPING.keys())
    return found


def parts(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from parts(value)


def home_of(config):
    """Returns the module that has a config's models, or None. A few families borrow those of another."""
    own = type(config).__module__.replace(".configuration_", ".modeling_")
    if importlib.util.find_spec(own):
        return own
    borrowed = transformers.MODEL_MAPPING.get(type(config), None)
    return borrowed and borrowed.__module__


@functools.cache
def code_has_experts(home):
    """Building every model would take minutes, so one whose code never mentions experts is taken to be dense."""
    return bool(home) and "experts" in Path(importlib.util.find_spec(home).origin).read_text()


def may_have_experts(config):
    return any(code_has_experts(home_of(part)) for part in parts(config))


def experts_of(block):
    named = (child for name, child in block.named_children() if name == "experts")
    typed = (child for child in block.children() if type(child).__name__.endswith("Experts"))
    return next(named, next(typed, None))


def is_moe(module):
    name = type(module).__name__
    return not name.endswith(("Attention", "MoA")) and (name.endswith("MoE") or experts_of(module) is not None)


class Found(BaseException):
    """Ends the building of a model, or its forward pass, with what was wanted of it."""


def moe_blocks(config):
    """Builds a config's model on the meta device, as far as its first MoE block if the layers are alike."""
    kinds = [
        kind
        for kind in vars(importlib.import_module(home_of(config))).values()
        if getattr(kind, "config_class", None) is type(config) and "PreTrained" not in kind.__name__
    ] or [transformers.MODEL_MAPPING[type(config)]]

    def on_register(_parent, _name, module):
        if module is not None and is_moe(module) and not config.to_dict().get("per_layer_config"):
            raise Found(module)

    try:
        with torch.device("meta"), torch.nn.modules.module.register_module_module_registration_hook(on_register):
            return [module for module in kinds[0](config).modules() if is_moe(module)]
    except Found as found:
        return list(found.args)


def measure(block, hidden):
    """Takes the width from the rows that reach the experts, their number from their weights, and top-k from the router."""

    def attribute(name):
        return next((vars(module)[name] for module in block.modules() if name in vars(module)), None)

    def on_rows(_module, args):
        raise Found(args[0].shape[-1])

    experts = experts_of(block)
    fixed = re.search(r"Top(\d+)Router", " ".join(type(module).__name__ for module in block.modules()))
    topk = int(fixed[1]) if fixed else attribute("top_k")
    if experts is None:  # They are rows of an embedding.
        return Shape(hidden, attribute("num_experts"), topk)
    if isinstance(experts, torch.nn.ModuleList | torch.nn.ModuleDict):
        count = sum(1 for expert in experts.children() if list(expert.parameters()))
    else:
        count = next((len(weight) for weight in experts.parameters() if weight.dim() == 3), attribute("num_experts"))
    if hasattr(experts, "input_size"):  # Their router reads values, which the meta device lacks.
        return Shape(experts.input_size, count, topk)
    if hasattr(block, "self_attn"):  # The block is a whole decoder layer.
        *_, chosen = block.router(torch.empty(1, hidden, device="meta"))
        return Shape(experts.gate_up_proj.shape[-1], count, chosen.shape[-1])
    with experts.register_forward_pre_hook(on_rows), torch.device("meta"), pytest.raises(Found) as width:
        hashed = "input_ids" in inspect.signature(block.forward).parameters
        block(torch.empty(1, 1, hidden), **({"input_ids": torch.zeros(1, 1, dtype=torch.long)} if hashed else {}))
    return Shape(width.value.args[0], count, topk)


def real_shape(config):
    """Returns the language model's largest MoE layer, or None if it has none."""
    if not may_have_experts(config):
        return None
    text = copy.deepcopy(config.get_text_config())
    try:
        blocks = moe_blocks(text)
    except (TypeError, AttributeError):  # Some defaults leave out a setting that has no bearing on the shape.
        layers = text.num_hidden_layers
        needed = {"head_dim": 64, "rope_theta": 1e4, "layer_types": ["conv"] * layers, "mlp_layer_types": ["sparse"] * layers}
        for part, (key, value) in itertools.product(parts(text), needed.items()):
            if vars(part).get(key) is None:
                setattr(part, key, value)
        blocks = moe_blocks(text)
    return max((measure(block, text.hidden_size) for block in blocks), default=None)


def with_every_option(config):
    """Returns a config with its MoE switched on and each null size set to a number of its own, or None if it is so already."""
    config = copy.deepcopy(config)
    text, changed = config.get_text_config(), False
    for number, (key, value) in enumerate(sorted(vars(text).items())):
        if value is False and re.fullmatch(r"(is|use|enable)_moe(_block)?", key):
            setattr(text, key, True)
        elif value is None and re.search("per_tok|top_k", key):
            setattr(text, key, 3)
        elif value is None and re.search("experts$|moe_.*size$", key):
            setattr(text, key, 8 * (number + 1))
        else:
            continue
        changed = True
    return config if changed else None


def test_every_family_has_the_shape_of_its_real_experts(epbench, configs):
    wrong, seen = {}, collections.Counter()
    for family, default in configs.items():
        complete = with_every_option(default) if may_have_experts(default) else None
        for config in [default, complete] if complete else [default]:
            got = epbench(config)
            try:
                want = real_shape(config)
            except TypeError:
                assert complete and config is default, f"{family} cannot be built"
                kind, right = "incomplete", "give --" in str(got) and "dense" not in got
            else:
                kind, right = ("moe", got == want) if want else ("dense", "it is a dense model" in str(got))
                seen["latent"] += bool(want) and want.hidden != config.get_text_config().hidden_size
            seen[kind] += 1
            if not right:
                wrong[family] = f"is {want if kind == 'moe' else kind}, but epbench says {got}"
    assert not wrong, "\n".join(f"{family} {text}" for family, text in wrong.items())
    assert seen["moe"] > 100 and seen["dense"] > 500 and seen["incomplete"] > 0 and seen["latent"] > 1, seen
