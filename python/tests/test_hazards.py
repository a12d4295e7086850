"""The library brings a Go runtime and UCX into the interpreter. Neither may get in its way."""

import copy
import ctypes
import ctypes.util
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import epmesh
import pytest
import torch
from epmesh import _dlpack
from ranks import Job, Rank, signal_when_waiting, when_waiting
from reference import HIDDEN, assert_same, batch, expected, run_experts


def is_loaded() -> bool:
    return "libepmesh" in Path("/proc/self/maps").read_text()


def mapping_of(address: int) -> str | None:
    """Returns the line of the memory map that has an address. Another mapping may soon take a freed one's place."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = line.split()[0].split("-")
        if int(start, 16) <= address < int(end, 16):
            return line
    return None


def output_of(program: str) -> str:
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def take_step(group: epmesh.Group) -> None:
    mine = batch(group.rank, 4)
    step = group.dispatch(*mine)
    assert_same(step.combine(run_experts(step.input, step.offsets, group.placement.local())), expected(mine))


def test_importing_loads_nothing_and_a_fork_after_loading_gets_an_error(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        assert not is_loaded(), "this process is a fork of one that has imported the package"
        group = rank.group()
        assert is_loaded()
        if (child := os.fork()) == 0:
            status = 1
            try:
                for call in group.dispatch, group.barrier, rank.group:
                    with pytest.raises(epmesh.Error, match="fork"):
                        call()
                group.close()
                group.mesh.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        take_step(group)
        rank.meet("stepped")

    cpu.run(2, main)


def test_a_missing_library_is_explained(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        os.environ["EPMESH_LIBRARY"] = str(rank.folder / "absent.so")
        with pytest.raises(epmesh.Error, match="absent.so.*EPMESH_LIBRARY"):
            rank.mesh()

    cpu.run(1, main)


def test_ctrl_c_ends_a_wait_and_the_halves_go_on_after_it(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        def interrupt_first(name: str, call: Callable[[], object]) -> None:
            if rank.number == 0:
                with pytest.raises(KeyboardInterrupt):
                    signal_when_waiting(signal.SIGINT)
                    call()
            rank.meet(name)

        interrupt_first("connect", rank.mesh)
        group, mine = rank.group(), batch(0, 4)
        interrupt_first("barrier", group.barrier)
        group.barrier()

        step = group.send_dispatch(*mine) if rank.number == 0 else None
        interrupt_first("receive", lambda: step and step.receive())
        step = step or group.send_dispatch(*mine)
        step.receive()
        step.output[:] = run_experts(step.input, step.offsets, group.placement.local())
        interrupt_first("combine", step.combine)
        assert_same(step.combine(), expected(mine))

        other = rank.group()
        interrupt_first("route", lambda: other.route(mine.ids))
        interrupt_first("dispatch", group.dispatch)
        if rank.number == 0:
            assert other.active() == [0]
            with pytest.raises(epmesh.ClosedError):
                group.dispatch()

    cpu.run(2, main)


def test_a_combine_that_is_resumed_still_has_the_outputs_that_the_caller_has_dropped(cpu: Job) -> None:
    def spoilt_when_freed(outputs: torch.Tensor) -> torch.Tensor:
        memory = bytearray(outputs.view(torch.uint8).flatten().tolist())
        tensor, same = (torch.frombuffer(memory, dtype=outputs.dtype) for _ in range(2))
        weakref.finalize(tensor.untyped_storage(), same.zero_)
        return tensor.view_as(outputs)

    def main(rank: Rank) -> None:
        group, mine = rank.group(), batch(rank.number, 8)
        step = group.dispatch(*mine)
        outputs = run_experts(step.input, step.offsets, group.placement.local())
        if rank.number == 0:
            signal_when_waiting(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                step.combine(spoilt_when_freed(outputs))
            gc.collect()
        rank.meet("interrupted")
        assert_same(step.combine(outputs), expected(mine))

    cpu.run(2, main)


def test_ctrl_c_just_before_a_callback_fails_it() -> None:
    # No Python runs between the four calls, as none does while the library works. Here, an audit hook might.
    program = """
import _thread, functools, operator
from epmesh import _abi, _library
load = functools.partial(_library.callback(_abi.Load, print), None, 2, 3)
print(*map(operator.methodcaller("__call__"), [load, _thread.interrupt_main, load, load]), repr(_library.failure()))
"""
    assert output_of(program) == "2 3\n2 3\n0 None 1 0 KeyboardInterrupt()\n"


def test_a_signal_handler_may_wait_for_a_transfer(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        def wait_briefly() -> None:
            with pytest.raises(TimeoutError):
                request.wait(timeout=0.1)
            request.cancel()

        request = epmesh.Endpoint(rank.mesh()).irecv(torch.zeros(1), 0)
        unraisable: list[object] = []
        sys.unraisablehook = unraisable.append
        when_waiting(wait_briefly)
        with pytest.raises(epmesh.Error, match="cancel"):
            request.wait()
        assert not unraisable

    cpu.run(1, main)


def test_a_handlers_exception_is_raised_even_if_the_call_succeeds_meanwhile(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        def handler(*_: object) -> None:
            rank.meet("signalled")
            rank.meet("passed")
            time.sleep(0.05)
            raise KeyboardInterrupt

        group = rank.group()
        if rank.number == 0:
            signal.signal(signal.SIGINT, handler)
            signal_when_waiting(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                group.all_gather(b"")
        else:
            rank.meet("signalled")
            group.all_gather(b"")
            rank.meet("passed")
        rank.meet("raised")

    cpu.run(2, main)


def test_a_wait_releases_the_gil_and_a_thread_or_a_signal_handler_may_close_the_group(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        first, second = rank.group(), rank.group()
        if rank.number == 0:
            when_waiting(threading.Thread(target=first.close).start)
            with pytest.raises(epmesh.ClosedError):
                first.dispatch()
            signal.signal(signal.SIGTERM, lambda *_: second.close())
            signal_when_waiting(signal.SIGTERM)
            with pytest.raises(epmesh.ClosedError):
                second.dispatch()
        rank.meet("closed")

    cpu.run(2, main)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1])
def test_signals_still_end_the_process(cpu: Job, number: int) -> None:
    def main(rank: Rank) -> None:
        signal.signal(number, signal.SIG_DFL)
        take_step(rank.group())
        os.kill(os.getpid(), number)
        time.sleep(10)

    cpu.run(1, main, {0: number})


def test_a_handler_from_before_loading_still_runs(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
        take_step(rank.group())
        with pytest.raises(KeyboardInterrupt):
            os.kill(os.getpid(), signal.SIGHUP)
            time.sleep(10)

    cpu.run(1, main)


def test_a_view_keeps_its_memory_after_all_is_closed_and_no_longer(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        group, endpoint = rank.group(), epmesh.Endpoint(rank.mesh())
        step, region = group.dispatch(*batch(0, 4)), endpoint.allocate(1 << 20)
        views = [step.output[:1], step.input[:1], region.tensor[:HIDDEN]]
        step.combine()
        still_open = group.dispatch()
        for closable in region, endpoint, group, group.mesh:
            closable.close()
        with pytest.raises(epmesh.ClosedError):
            still_open.combine()
        gc.collect()
        assert [view.fill_(1).float().sum() for view in views] == [HIDDEN] * 3
        address = views[0].data_ptr()
        window = mapping_of(address)
        del views, step, region, still_open
        assert window is not None and mapping_of(address) != window

    cpu.run(2, main)


def test_a_group_that_is_dropped_in_a_step_frees_its_memory(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        address = (step := rank.group().dispatch(*batch(0, 4))).output.data_ptr()
        window = mapping_of(address)
        del step
        assert window is not None and mapping_of(address) != window

    cpu.run(1, main)


def test_the_views_that_a_gpu_gets_share_their_memory_and_keep_its_owner() -> None:
    memory = (ctypes.c_uint8 * 8)(*range(8))
    view = _dlpack.borrow_bytes(ctypes.addressof(memory), 8, torch.device("cpu"), memory).view(torch.int16)[1:].detach()
    owner = weakref.ref(memory)
    del memory
    gc.collect()
    view.fill_(-1)
    assert list(owner() or ()) == [0, 1, *[255] * 6]
    del view
    assert owner() is None


def test_a_group_that_is_dropped_leaves(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        group = rank.group()
        take_step(group)
        rank.meet("stepped")
        if rank.number == 0:
            with pytest.raises(epmesh.PartialError) as caught:
                group.dispatch(*batch(0, 8)).combine()
            assert "timeout" not in caught.value.causes
        del group
        rank.meet("noticed")

    cpu.run(2, main)


def test_a_copy_of_a_model_shares_its_group_and_a_pickle_is_refused(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        model, endpoint = torch.nn.Module(), epmesh.Endpoint(rank.mesh())
        model.group = group = rank.group()
        take_step(group)
        assert copy.deepcopy(model).group is group
        transfers = endpoint, endpoint.allocate(8), endpoint.irecv(torch.zeros(1), 0)
        for resource in group, group.mesh, group.placement, group.empty_routes(), group.dispatch(), *transfers:
            assert copy.copy(resource) is resource
            with pytest.raises(TypeError, match="each process makes its own"):
                pickle.dumps(resource)

    cpu.run(1, main)


def test_a_program_exits_cleanly_with_everything_open() -> None:
    program = """
import atexit, epmesh, torch, torch.distributed as dist
atexit.register(lambda: print(int(rows.sum())))
mesh = epmesh.Mesh(dist.HashStore(), rank=0, ranks=1)
request = epmesh.Endpoint(mesh).irecv(torch.zeros(1), 0)
group = epmesh.Group(mesh, experts=1, top_k=1, hidden=8, max_tokens=1)
rows = group.dispatch(torch.ones(1, 8).bfloat16(), torch.zeros(1, 1).int(), torch.ones(1, 1)).input
"""
    assert output_of(program) == "8\n"


def another_ucx_user() -> ctypes.CDLL:
    """Loads UCX as a library such as NIXL does, for all to see."""
    return ctypes.CDLL(ctypes.util.find_library("ucp") or "libucp.so.0", os.RTLD_GLOBAL)


def test_meshes_close_safely_when_ucx_was_loaded_first(cpu: Job) -> None:
    def main(rank: Rank) -> None:
        another_ucx_user()
        for attempt in range(10):
            store = torch.distributed.PrefixStore(str(attempt), rank.store)
            with epmesh.Mesh(store, rank=rank.number, ranks=2, transport="tcp") as mesh:
                take_step(epmesh.Group(mesh, experts=6, top_k=2, hidden=HIDDEN, max_tokens=8))

    cpu.run(2, main)


def test_another_user_of_ucx_keeps_its_routines_and_its_log(cpu: Job, capfd: pytest.CaptureFixture[str]) -> None:
    def main(rank: Rank) -> None:
        take_step(rank.group())
        ucx = another_ucx_user()
        address = ctypes.cast(ctypes.CDLL(None).ucs_socket_send, ctypes.c_void_p).value
        assert address == ctypes.cast(ucx.ucs_socket_send, ctypes.c_void_p).value
        os.environ["UCX_NET_DEVICES"] = "no-such-device"  # about which UCX logs a warning
        os.environ["UCX_TLS"] = "tcp,self"
        features = (ctypes.c_uint64 * 16)(1, 1)  # a ucp_params_t that asks for tag matching
        ucx.ucp_init_version(1, 10, features, None, ctypes.byref(ctypes.c_void_p()))
        ucx.ucs_log_flush()

    cpu.run(1, main)
    assert "no-such-device" in capfd.readouterr().out
