"""The placements that `epbench plan` writes."""

import json
import os
from collections import Counter
from itertools import chain
from pathlib import Path

from ._errors import BadInputError

_FORMAT, _VERSION = "epmesh-placement", 1


class PlacementFile:
    """The tables of a model's layers, read from a file. A group checks a table when it is given one.

    Attributes:
        experts: in each layer.
        ranks: that the tables are for.
        tables: by layer. That of None is for the layers that have none of their own.
        max_local_experts: the least with which a group takes all of the tables.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            stored = json.loads(Path(path).read_bytes())
            if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
                raise ValueError(f'it is not a placement, which has "format": "{_FORMAT}": make one with epbench plan')
            if stored["format_version"] != _VERSION:
                raise ValueError(f"its format_version is {stored['format_version']}, but this epmesh reads {_VERSION}")
            self.experts: int = stored["experts"]
            self.ranks: int = stored["ranks"]
            self.tables: dict[int | None, list[list[int]]] = {e.get("layer"): e["table"] for e in stored["layers"]}
            if not self.tables or len(self.tables) != len(stored["layers"]):
                raise ValueError("it must have tables, and only one for a layer")
            self.max_local_experts = max(max(Counter(chain(*table)).values()) for table in self.tables.values())
        except KeyError as error:
            raise BadInputError(f"epmesh: {path}: it lacks the field {error}") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise BadInputError(f"epmesh: {path}: {error}") from None

    def table(self, layer: int) -> list[list[int]]:
        """Returns a layer's table, for `Group.new_placement` or `Placement.set`."""
        table = self.tables.get(layer, self.tables.get(None))
        if table is None:
            raise BadInputError(f"epmesh: the placement has no table for layer {layer}, but for {list(self.tables)}")
        return table
