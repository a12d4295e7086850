"""The fixtures and the environment are those of the epmesh package's tests."""

from conftest import cpu, gpu, job

__all__ = ["cpu", "gpu", "job"]
