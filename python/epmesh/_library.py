"""Loading libepmesh.so, and what all calls to it share: errors, waits, callbacks and handles."""

import _thread
import ctypes
import functools
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import GeneratorType
from typing import Any, NoReturn, cast

from . import _abi
from ._errors import BadInputError, ClosedError, Error, OutOfOrderError, PartialError
from ._names import in_python

_OUT_OF_ORDER = _abi.STATUSES.index("out_of_order")
_EXCEPTIONS: dict[str, type[Error]] = {
    "bad_input": BadInputError,
    "out_of_order": OutOfOrderError,
    "closed": ClosedError,
    "partial": PartialError,
}


class _Library:
    """The calls, without their prefix. The first loads it, since that starts threads, which a fork would lose."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        call = getattr(_load(), f"epmesh_{name}")
        if name == "last_error":
            call.restype = ctypes.POINTER(_abi.Error)
        elif name == "free":
            call.argtypes, call.restype = [ctypes.c_void_p], None
        else:
            call.argtypes = [_abi.PARAMETERS[letter] for letter in _abi.CALLS[name]]
        setattr(self, name, call)
        return call


lib = _Library()


@functools.cache
def _load() -> ctypes.CDLL:
    path = os.environ.get("EPMESH_LIBRARY") or str(Path(__file__).with_name("libepmesh.so"))
    try:
        library = ctypes.CDLL(path)  # whose calls release the GIL
    except OSError as error:
        raise Error(f"epmesh: {error}: install the package with pip, or set EPMESH_LIBRARY to a libepmesh.so") from None
    if (version := library.epmesh_version()) < _abi.VERSION:
        raise Error(f"epmesh: {path} has version {version} but this package needs {_abi.VERSION}: use a newer one")
    return library


# The exception of a callback, by the thread that ran it, until the call that it ended raises it again.
_raised: dict[int, BaseException] = {}


def failure(result: Any = None) -> BaseException:
    """Returns the exception for the call of this thread's that has just failed, with its result if it has one."""
    if (raised := _raised.pop(threading.get_ident(), None)) is not None:
        return raised
    last = lib.last_error().contents
    status = _abi.STATUSES[last.status] if last.status < len(_abi.STATUSES) else "failed"
    text, causes = in_python(last.text.decode(errors="replace")), last.causes
    ranks, tokens = _abi.from_list(last.ranks), _abi.from_list(last.tokens)
    if status == "expired":
        return TimeoutError(text)
    error = _EXCEPTIONS.get(status, Error)(text)
    error.causes = frozenset(name for bit, name in enumerate(_abi.STATUSES) if causes >> bit & 1)
    error.ranks = tuple(ranks)
    if isinstance(error, PartialError):
        error.tokens, error.result = tuple(tokens), result
    return error


def failed(status: int) -> bool:
    """Returns whether a call must raise. It may have succeeded just as a signal handler raised."""
    return status != 0 or (len(_raised) > 0 and threading.get_ident() in _raised)


def check(status: int, result: Any = None) -> None:
    if failed(status):
        raise failure(result)


def _run_callbacks() -> Generator[int, Any, None]:
    """Runs each call that it is sent, and any signal handlers that are due. Yields 1 if one has raised, and else 0.

    Python runs handlers on entering its next function, before any `try` in that, and ctypes would drop what they raise
    and leave the callback's result undefined. A generator resumes inside its `try`.
    """
    status = 0
    while True:
        try:
            while True:
                status = _run((yield status))
        except GeneratorExit:
            return
        except BaseException as error:  # noqa: BLE001
            _raised.setdefault(threading.get_ident(), error)
            status = 1


def _run(call: BaseException | None) -> int:
    if call is not None:
        function, _user, *args = call.args
        function(*args)
    return 0


def _new_runner() -> "GeneratorType[int, Any, None]":
    runner = _run_callbacks()
    next(runner)
    return cast("GeneratorType[int, Any, None]", runner)


def callback(kind: Any, function: Callable[..., object]) -> Any:
    """Wraps a function for a call that runs it on the calling thread. That call raises what the function does."""
    # No function of Python's may come between ctypes and the runner, whose `send` takes one argument. So an exception
    # gathers the arguments, and is sent when ctypes asks it for an integer. The cache, of nothing, only binds `send`.
    call = type("Call", (BaseException,), {"__index__": functools.lru_cache(0)(_new_runner().send)})
    return kind(functools.partial(call, function))


_handlers = _new_runner()
_POLL = _abi.Poll(_handlers.send)
_INTERRUPTIBLE = ctypes.byref(_abi.sized(_abi.Wait, poll=_POLL))
_main_thread = threading.main_thread().ident


def _adopt_main_thread() -> None:
    global _main_thread
    _main_thread = threading.get_ident()


os.register_at_fork(after_in_child=_adopt_main_thread)


def wait() -> Any:
    """Returns the wait for a call. On the main thread it runs signal handlers, so Ctrl-C ends the call.

    A call from within such a handler runs no others.
    """
    return _INTERRUPTIBLE if threading.get_ident() == _main_thread and not _handlers.gi_running else None


def wait_for(timeout: float | None) -> Any:
    """Returns a wait that also ends after so many seconds."""
    if timeout is None:
        return wait()
    return ctypes.byref(_abi.sized(_abi.Wait, timeout_ns=nanoseconds(timeout), poll=_POLL if wait() else _abi.Poll()))


def nanoseconds(seconds: float) -> int:
    if not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
        raise BadInputError(f"epmesh: the timeout is {seconds!r} but must be a number of seconds, at least 0")
    return max(1, int(min(seconds * 1e9, 2**62)))


@contextmanager
def block(kind: Any) -> Iterator[Any]:
    """Gives a pointer for a call to set to memory of the library's, and frees that afterwards."""
    pointer = ctypes.POINTER(kind)()
    try:
        yield pointer
    finally:
        lib.free(pointer)


def ranks_from(call: Callable[..., int], handle: int) -> list[int]:
    with block(_abi.List) as ranks:
        check(call(handle, ctypes.byref(ranks)))
        return _abi.from_list(ranks.contents)


def opened(call: Callable[..., int], *args: Any) -> int:
    """Returns the handle that a call gives through its last parameter."""
    handle = ctypes.c_uint64()
    if failed(call(*args, ctypes.byref(handle))):
        error = failure()
        close(handle.value)
        raise error
    return handle.value


def close(handle: int, *in_use: object) -> None:
    """Closes a handle. `in_use` is what the library may touch until then."""
    if lib.close(handle) == _OUT_OF_ORDER:
        # This is a signal handler or a finalizer, which is running within another call of this thread's.
        _thread.start_new_thread(functools.partial(close, handle, *in_use), ())


class Resource:
    """What stands for an object of the library's. A copy of a model shares it, and no other process can have it."""

    __slots__ = ()

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"epmesh: a {type(self).__name__} cannot be pickled: each process makes its own")


class Handle:
    """Owns a handle, and closes it when collected or when the interpreter exits, unless that has been done."""

    def __init__(self, value: int, *in_use: object) -> None:
        self.value = value
        self.close = weakref.finalize(self, close, value, *in_use)


def hold(group_or_region: int) -> Handle:
    """Returns what keeps the memory of views mapped. Other exit handlers may read them, so it outlasts those."""
    handle = Handle(opened(lib.hold, group_or_region))
    not_at_exit(handle.close)
    return handle


def not_at_exit(finalizer: Any) -> None:
    finalizer.atexit = False
