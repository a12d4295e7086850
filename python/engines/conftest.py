"""The fixtures and the environment are those of the epmesh package's tests."""

from conftest import _import_once, cpu

__all__ = ["_import_once", "cpu"]
