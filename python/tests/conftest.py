"""This process never loads the library or starts CUDA, so that each test can fork its ranks, which is quick."""

import gc
import importlib
import os
import signal
from pathlib import Path

os.environ.update(UCX_NET_DEVICES="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

# A shell's background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest

pytest.register_assert_rewrite("conformance", "ranks", "reference")

from ranks import Job, has_gpu


@pytest.fixture(scope="session", autouse=True)
def _import_once() -> None:
    """PyTorch imports these at their first use, which would take seconds on every rank."""
    for module in "_dynamo", "_functorch.aot_autograd", "_dynamo.backends.debugging", "distributed.tensor":
        importlib.import_module(f"torch.{module}")
    gc.freeze()


@pytest.fixture
def cpu(tmp_path: Path) -> Job:
    return Job(tmp_path, "cpu")


@pytest.fixture
def gpu(tmp_path: Path) -> Job:
    return Job(tmp_path, "cuda" if has_gpu() else "simulator")


@pytest.fixture(params=["cpu", "gpu"])
def job(request: pytest.FixtureRequest) -> Job:
    chosen: Job = request.getfixturevalue(request.param)
    return chosen


@pytest.fixture(params=["cpu", "cuda"] if has_gpu() else ["cpu"])
def hardware(request: pytest.FixtureRequest, tmp_path: Path) -> Job:
    """For what the simulator cannot stand in for: compiled code and whole models."""
    return Job(tmp_path, request.param)
