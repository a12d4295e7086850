"""DeepEP's events. The modules `envs`, `math` and `testing` have what its tests of Buffer import, and no more."""

from _epmesh_compat.streams import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
