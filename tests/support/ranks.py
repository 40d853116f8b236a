"""Runs a function on real gloo ranks. They fork from one warm process, where Ray Train would take half a minute."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path

from orchestrator.steps.job import RanksLostError

ROOT = Path(__file__).resolve().parents[2]

ON_GPUS = "TEST_RANKS_ON_GPUS"
"""Where this variable is set, ranks have a GPU and speak NCCL. Several may share one card."""

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.warm"])


def free_ports(count):
    """All are held until the last is found, since the kernel may hand out a closed one again."""
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def free_port():
    return free_ports(1)[0]


def run_on_ranks(function, world_size, poll=lambda: None, timeout=600, threads=1):
    """Returns each rank's result. Raises what a rank raised, or RanksLostError if one died."""
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
        ranks = [
            _FORKS.Process(target=_rank, args=(function, environment, rank, threads, Path(scratch)))
            for rank in range(world_size)
        ]
        for rank in ranks:
            rank.start()
        try:
            deadline = time.monotonic() + timeout
            while None in (codes := [rank.exitcode for rank in ranks]) and not any(codes):
                assert time.monotonic() < deadline, "the ranks hang"
                wait([rank.sentinel for rank in ranks if rank.exitcode is None], 0.05)
                poll()
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        poll()
        errors = [pickle.loads(path.read_bytes()) for path in Path(scratch).glob("error-*")]
        for error in errors:
            if hasattr(error, "exit_status"):
                raise error
        if any(codes):
            raise RanksLostError(f"the ranks exited with {codes}: {errors}")
        return [pickle.loads(Path(scratch, f"result-{rank}").read_bytes()) for rank in range(world_size)]


def _rank(function, environment, rank, threads, scratch):
    import traceback

    import torch

    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(threads)
    if on_gpus := os.environ.get(ON_GPUS):
        # NCCL refuses two ranks on one card, unless it takes them for different hosts.
        card = rank % torch.cuda.device_count()
        os.environ.update(LOCAL_RANK=str(card), NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
        torch.cuda.set_device(card)
    torch.distributed.init_process_group(
        "nccl" if on_gpus else "gloo", f"file://{scratch}/meeting", rank=rank, world_size=int(os.environ["WORLD_SIZE"])
    )
    try:
        (scratch / f"result-{rank}").write_bytes(pickle.dumps(function()))
        if environment["WORLD_SIZE"] != "1":
            torch.distributed.barrier()
    except Exception as error:
        if not hasattr(error, "exit_status"):
            traceback.print_exc()
        (scratch / f"partial-{rank}").write_bytes(pickle.dumps(error))
        (scratch / f"partial-{rank}").rename(scratch / f"error-{rank}")
        os._exit(1)
    os._exit(0)
