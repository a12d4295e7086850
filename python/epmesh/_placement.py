"""Which ranks hold each expert."""

from collections.abc import Hashable, Iterable, Sequence
from ctypes import byref
from typing import Any

from . import _abi
from ._device import Device
from ._errors import BadInputError
from ._library import Resource, block, check, lib


class Placement(Resource):
    """A table in a group's memory, which lists the ranks of each expert. It lasts as long as the group.

    Tokens are spread evenly over an expert's replicas on active ranks. All ranks must use the same table in a step.
    """

    def __init__(self, handle: int, device: Device) -> None:
        self._handle, self._device = handle, device

    def _describe(self, field: str, convert: Any) -> Any:
        with block(_abi.PlacementInfo) as info:
            check(lib.placement_describe(self._handle, byref(info)))
            return convert(getattr(info.contents, field))

    def table(self) -> list[list[int]]:
        """Returns the ranks of each expert."""
        return list(self._describe("table", _abi.from_table))

    def local(self) -> list[int]:
        """Returns this rank's experts, in the order of a step's rows."""
        return list(self._describe("local", _abi.from_list))

    def load(self) -> list[int]:
        """Returns the rows that each expert has received on this rank since the table was set."""
        return list(self._describe("load", _abi.from_list))

    def set(self, table: Sequence[Sequence[int]]) -> None:
        """Replaces the table, between steps. A GPU first waits for its stream, and captured graphs follow."""
        check(lib.placement_set(self._handle, byref(_abi.to_table(table)), self._device.stream()))


def handle_of(placement: Placement) -> int:
    """Returns its handle as an int64, which an operator can take. Modulo 2**64 that is the handle again."""
    if not isinstance(placement, Placement):
        raise BadInputError(f"epmesh: placement is {type(placement).__name__} but must be from Group.new_placement")
    return placement._handle if placement._handle < 2**63 else placement._handle - 2**64


def plan(
    ranks: Iterable[int],
    *,
    experts: int = 0,
    current: Sequence[Sequence[int]] = (),
    load: Iterable[int] = (),
    hosts: Sequence[Hashable] = (),
    min_replicas: int = 1,
    spare: int = 0,
    max_local_experts: int = 0,
    rebalance: bool = False,
) -> list[list[int]]:
    """Returns a table for a placement. The same arguments give the same table on every rank.

    Args:
        ranks: those that the table may use.
        experts: how many there are, if neither `current` nor `load` says.
        current: the table in use, from which the new one differs as little as it can.
        load: the tokens of each expert on all ranks together. By default it is even.
        hosts: the host of each rank, indexed by rank. An expert's replicas are kept on different hosts.
        min_replicas: of each expert.
        spare: further replicas, for the busiest experts.
        max_local_experts: the most on one rank, or 0 for no bound.
        rebalance: lets experts move to even out the load, and not only because ranks have come or gone.
    """
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    request = _abi.sized(
        _abi.PlanRequest,
        ranks=_abi.to_list(ranks),
        current=_abi.to_table(current),
        experts=experts,
        load=_abi.to_list(load),
        hosts=_abi.to_list(numbers[host] for host in hosts),
        min_replicas=min_replicas,
        spare=spare,
        max_local_experts=max_local_experts,
        rebalance=rebalance,
    )
    with block(_abi.Table) as table:
        check(lib.plan(byref(request), byref(table)))
        return _abi.from_table(table.contents)
