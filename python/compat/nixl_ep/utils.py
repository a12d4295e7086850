"""NIXL EP's events."""

from _epmesh_compat.streams import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
