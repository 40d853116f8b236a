"""Runs a function on real gloo ranks, without Ray Train's half minute of start-up."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_on_ranks(function, world_size, timeout=400):
    """Returns each rank's result, or raises what the first rank to fail raised."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "function").write_bytes(pickle.dumps(function))
        group = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, scratch],
                cwd=ROOT,
                env=os.environ | group | {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"},
            )
            for rank in range(world_size)
        ]
        try:
            deadline = time.monotonic() + timeout
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.05)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        for failure in sorted(Path(scratch).glob("error-*")):
            raise pickle.loads(failure.read_bytes())
        assert not any(codes), f"the ranks exited with {codes}"
        return [pickle.loads(Path(scratch, f"result-{rank}").read_bytes()) for rank in range(world_size)]


def _rank_main(scratch):
    import torch.distributed

    rank = os.environ["RANK"]
    function = pickle.loads((scratch / "function").read_bytes())
    torch.distributed.init_process_group("gloo")
    try:
        result = function()
    except Exception as error:
        (scratch / f"partial-{rank}").write_bytes(pickle.dumps(error))
        (scratch / f"partial-{rank}").rename(scratch / f"error-{rank}")
        raise
    (scratch / f"result-{rank}").write_bytes(pickle.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _rank_main(Path(sys.argv[1]))
