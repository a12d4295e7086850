"""The exceptions."""

from collections.abc import Mapping
from typing import Any


class Error(RuntimeError):
    """The base of the package's exceptions.

    `causes` names every kind of failure that applies, as epmesh.h's statuses do, in lower case: "gone", "timeout",
    "dropped", "mismatch", "masked", "abandoned", "agreeing", "no_quorum", "canceled", "forked" and so on.
    `ranks` are the peers at fault, if any.
    """

    causes: frozenset[str] = frozenset()
    ranks: tuple[int, ...] = ()


class BadInputError(Error, ValueError):
    """A call was refused for its arguments. It sent nothing and used up no step."""

    causes = frozenset({"bad_input"})


class OutOfOrderError(Error):
    """A call was refused because a step is not ready for it, or has ended."""

    causes = frozenset({"out_of_order"})


class ClosedError(Error):
    """The object, or what it belongs to, has been closed."""

    causes = frozenset({"closed"})


class PartialError(Error):
    """A call went on without some ranks.

    `result` is what the call would have returned. In a combine's, the rows that `tokens` lists lost a slot and must
    not be used, and all others are right. `ranks` failed, or had experts that tokens could not reach.
    """

    tokens: tuple[int, ...] = ()
    result: Any = None


for _exception in Error, BadInputError, OutOfOrderError, ClosedError, PartialError:
    _exception.__module__ = "epmesh"  # which tracebacks and pickles then name


def choose(setting: str, name: str, choices: Mapping[str, int]) -> int:
    """Returns the number of a named choice."""
    if name not in choices:
        raise BadInputError(f"epmesh: {setting} is {name!r} but must be one of {', '.join(map(repr, choices))}")
    return choices[name]
