"""The SLURM batch script, and what it runs on each node. All that comes from a config or a profile is quoted."""

from __future__ import annotations

import os
import re
import shlex
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil

from orchestrator.compute.cluster import Share, connect, count_nodes, started_node
from orchestrator.compute.environment import add_ray_train_defaults
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.launch.launcher import COMMAND, VARIABLE, JobSpec
from orchestrator.launch.slurm_profile import Allocation, GpuAllocation, SlurmProfile
from orchestrator.steps.process import interruptible, uninterruptible

INTERFACE = "ORCHESTRATOR_INTERFACE"
ANNOUNCEMENT = "RAY_HEAD="
"""The batch script waits for a line that starts with this, and then starts the other nodes."""
_SECONDS_FOR_NODES_TO_JOIN = 600


def share_of(environment: Mapping[str, str]) -> Share:
    cpus = int(environment.get("SLURM_CPUS_PER_TASK") or environment["SLURM_CPUS_ON_NODE"])
    visible = [name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    granted = "SLURM_STEP_GPUS" in environment or "SLURM_JOB_GPUS" in environment
    gpus = int(environment.get("SLURM_GPUS_ON_NODE") or len(visible) * granted)
    mebibytes = (
        int(environment.get("SLURM_MEM_PER_NODE", 0))
        or cpus * int(environment.get("SLURM_MEM_PER_CPU", 0))
        or gpus * int(environment.get("SLURM_MEM_PER_GPU", 0))
    )
    interface = environment.get(INTERFACE)
    return Share(cpus, gpus, mebibytes << 20 or None, _address_of(interface) if interface else None)


@contextmanager
def as_head() -> Iterator[None]:
    """Within this block, this process is connected to a cluster of all the job's nodes."""
    share, nodes = share_of(os.environ), int(os.environ["SLURM_JOB_NUM_NODES"])
    add_ray_train_defaults()  # `connect` would add them too late, since the node starts Ray first.
    with started_node(share) as head:
        print(f"{ANNOUNCEMENT}{head.head_address}", flush=True)
        with connect(head.head_address), interruptible():
            deadline = time.monotonic() + _SECONDS_FOR_NODES_TO_JOIN
            while (joined := count_nodes()) < nodes:
                if time.monotonic() > deadline:
                    raise StoppedError(f"only {joined} of {nodes} nodes have joined Ray at {head.head_address}")
                time.sleep(0.25)
            print(f"Ray is up on {nodes} × {share.cpus} CPUs and {share.gpus} GPUs", file=sys.stderr, flush=True)
            yield


def as_worker(head_address: str) -> None:
    """Serves until the head is gone. A signal is for the head to act on, which needs this node to save."""
    with uninterruptible():
        if _answers(head_address):
            with started_node(share_of(os.environ), head_address) as worker:
                while _answers(head_address):
                    if not worker.is_alive():
                        raise OrchestratorError(f"Ray has died on {socket.gethostname()}")
                    time.sleep(1)


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except ConnectionRefusedError:
        return False
    except OSError:  # A busy or unreachable head is for Ray to judge.
        pass
    return True


def _address_of(interface: str) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }
    if interface not in addresses:
        known = ", ".join(addresses)
        raise InputError(f"the profile's `interface` is {interface}, but {socket.gethostname()} has only {known}")
    return addresses[interface]


_BODY = """
# A token for this job alone. It is only ever in the environment of the job's own processes.
unset RAY_ADDRESS RAY_AUTH_TOKEN_PATH
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
set +e

# The first node starts Ray, prints its address, and then drives the run.
pipe=$(mktemp -d)/head
mkfifo "$pipe" || exit 1
srun --relative=0 --nodes=1 --ntasks=1 "${step[@]}" >"$pipe" &
head=$!
exec 3<"$pipe"
rm -r "${pipe%/head}"
trap 'warned=1; kill -USR1 "$head" 2>/dev/null' USR1
while read -r line <&3 && [[ $line != "$announcement"* ]]; do printf '%s\\n' "$line"; done
address=${line#"$announcement"}

# The others join it, and leave when it is gone. If one of them fails, the run saves and starts again.
if [[ $line == "$announcement"* ]] && ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    {
        srun --relative=1 --nodes="$others" --ntasks="$others" --kill-on-bad-exit=1 "${step[@]}" --join "$address" ||
            kill -USR1 "$head" 2>/dev/null
    } &
fi
cat <&3 &

# A signal ends `wait` too, so this asks again once the head is really gone.
while kill -0 "$head" 2>/dev/null; do wait "$head"; done
wait "$head"
status=$?
wait
if ((status > 128)) && [[ -n ${warned-} ]]; then status=$stopped; fi

# A job that is no longer RUNNING has been cancelled, or SLURM is requeueing it already.
if ((status == stopped && ${SLURM_RESTART_COUNT:-0} < max_requeues)) &&
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def batch_script(profile: SlurmProfile, allocation: Allocation, order: JobSpec) -> str:
    variables = profile.env | {VARIABLE: order.to_json()}
    if profile.interface:
        variables = (
            dict.fromkeys((INTERFACE, "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), profile.interface) | variables
        )
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(option)}" for option in _options(profile, allocation, order)),
        "",
        "set -e",
        *profile.setup,
        "",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f"step=({shlex.join(_step(profile, allocation))})",
        f"stopped={StoppedError.exit_status} max_requeues={profile.max_requeues} announcement={ANNOUNCEMENT}",
    ]
    return "\n".join(lines) + "\n" + _BODY


def _options(profile: SlurmProfile, allocation: Allocation, order: JobSpec) -> list[str]:
    extra = [*profile.options, *allocation.options]
    named = {option.partition("=")[0] for option in extra}
    gpus = _gpus(allocation)
    kind = f"{allocation.gpu_type}:" if isinstance(allocation, GpuAllocation) and allocation.gpu_type else ""
    whole_memory = not allocation.cpus and not named & {"--mem-per-cpu", "--mem-per-gpu"}
    values = {
        "job-name": order.job_name,
        "account": profile.account,
        "partition": allocation.partition,
        "nodes": allocation.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": allocation.cpus,
        "mem": f"{allocation.memory}M" if allocation.memory else "0" if whole_memory else None,
        "gres": f"gpu:{kind}{gpus}" if gpus else None,
        "time": allocation.time,
        "signal": f"B:USR1@{profile.save_seconds}",
        "output": "%x-%j.out",
        "open-mode": "append",
    }
    options = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [*options, "--requeue", *["--exclusive"] * (not allocation.cpus), *extra]


def _directive(option: str) -> str:
    """sbatch splits these lines by rules of its own: a backslash escapes, also within quotes."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w%@:,./=+-]*", value, re.ASCII):
        value = '"' + re.sub(r'([\\"])', r"\\\1", value) + '"'
    return f"{name}{equals}{value}"


def _step(profile: SlurmProfile, allocation: Allocation) -> list[str]:
    """The arguments of `srun` that start one node."""
    container, words = profile.container, ["--whole", "--export=ALL", "--unbuffered", "--input=none"]
    if allocation.cpus:
        words.append(f"--cpus-per-task={allocation.cpus}")
    if container and container.runtime == "pyxis":
        mounts = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts)
        words += [f"--container-image={container.image}", *[f"--container-mounts={mounts}"] * bool(mounts)]
    elif container:
        binds = [f"--bind={mount}" for mount in container.mounts]
        # Apptainer would evaluate the environment's values as shell.
        words += [container.runtime, "exec", "--no-eval", *["--nv"] * bool(_gpus(allocation)), *binds, container.image]
    # -P, since a folder called `orchestrator` may lie where the job was submitted.
    return [*words, profile.python or ("python" if container else sys.executable), "-P", *COMMAND]


def _gpus(allocation: Allocation) -> int:
    return allocation.gpus if isinstance(allocation, GpuAllocation) else 0
