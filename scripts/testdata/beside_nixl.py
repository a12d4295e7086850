"""Uses the installed wheel and NIXL's in one process, each with its own UCX.

usage: beside_nixl.py nixl|epmesh    The argument says whose UCX is loaded first.
"""

import ctypes
import os
import signal
import sys
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# NIXL's protobuf crashes if conda-forge's PyTorch has loaded another. This does not load NIXL's UCX yet.
ctypes.CDLL(str(next(Path(sysconfig.get_path("platlib")).glob("nixl_cu*/_bindings*.so"))))

import epmesh
import torch
import torch.distributed as dist


def mapped(name: str) -> set[str]:
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    return {path for path in paths if Path(path).name.startswith(name)}


def process_state() -> list[bytes]:
    """Returns what UCX changes if it is let: the first instructions of the calls that unmap, and two signals' handlers."""
    libc = ctypes.CDLL("libc.so.6")
    state = [ctypes.string_at(ctypes.cast(libc[name], ctypes.c_void_p), 16) for name in ("mmap", "munmap", "shmdt", "madvise")]
    for number in signal.SIGHUP, signal.SIGILL:
        action = ctypes.create_string_buffer(256)
        libc.sigaction(number, None, action)
        state.append(action.raw[:8])
    return state


def use_epmesh() -> None:
    before, store = process_state(), dist.HashStore()

    def serve(rank: int) -> None:
        x = torch.randn(64, 1024).bfloat16()
        for transport in "tcp", "shm", "rma":
            with (
                epmesh.Mesh(dist.PrefixStore(transport, store), rank=rank, ranks=2, transport=transport) as mesh,
                epmesh.Group(mesh, experts=2, top_k=1, hidden=1024, max_tokens=64) as group,
            ):
                step = group.dispatch(x, torch.full((64, 1), 1 - rank), torch.ones(64, 1))
                step.output.copy_(-step.input)
                assert torch.equal(step.combine(), -x)
                group.barrier()

    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(serve, range(2)))
    assert process_state() == before, "epmesh has changed the C library or a signal's handler"


def start_nixl() -> Callable[[], None]:
    """Returns a function that makes a transfer between two agents."""
    from nixl import nixl_agent

    source, target = torch.zeros(1 << 18), torch.zeros(1 << 18)
    writer: Any = nixl_agent("writer")
    owner: Any = nixl_agent("owner")
    writer.register_memory(source)
    owner.register_memory(target)
    writer.add_remote_agent(owner.get_agent_metadata())
    # Loading one of its RDMA modules does this, on a host that has the drivers for it.
    for path in mapped("libucp-"):
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    def transfer() -> None:
        source.normal_()
        request = writer.initialize_xfer("WRITE", writer.get_xfer_descs(source), owner.get_xfer_descs(target), "owner", b"done")
        writer.transfer(request)
        while writer.check_xfer_state(request) == "PROC" or not owner.check_remote_xfer_done("writer", b"done"):
            time.sleep(0.01)
        request.release()
        assert torch.equal(target, source)

    return transfer


def main(first: str) -> None:
    if first == "epmesh":
        use_epmesh()
        (path,) = mapped("libucp")
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    use_nixl = start_nixl()
    use_nixl()
    use_epmesh()
    use_nixl()

    ours = {path for path in mapped("libuc") if "/nixl" not in path}
    assert len(mapped("libucp")) == 2, mapped("libucp")
    assert all(path.startswith(str(Path(epmesh.__file__).parent)) for path in ours), ours
    assert "libuct_ib.epmesh.so" in {Path(path).name for path in ours}, f"the RDMA module is not among {ours}"
    print(f"both work with {first} loaded first", flush=True)
    os._exit(0)  # NIXL's libnl can crash in its destructor, with or without epmesh


if __name__ == "__main__":
    main(*sys.argv[1:])
