"""The SLURM launcher: its profile, the batch script, and what that runs on each node.

All that comes from a config or a profile is quoted.
"""

from __future__ import annotations

import os
import re
import shlex
import socket
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, Self

import psutil
from pydantic import AfterValidator, Field, model_validator

from orchestrator.compute.cluster import Share, connect, count_nodes, started_node, suspect_nodes
from orchestrator.compute.ray_internals import add_ray_train_defaults
from orchestrator.config.section import Section
from orchestrator.errors import BadNodesError, InputError, OrchestratorError, StoppedError, some_of
from orchestrator.launch.launcher import (
    COMMAND,
    CPU_STAGES,
    SECRET_VARIABLE,
    VARIABLE,
    Handle,
    JobSpec,
    JobState,
    Launcher,
    Line,
    Mebibytes,
    Natural,
    Positive,
    RefusedError,
    Verbatim,
    call,
    matching,
)
from orchestrator.steps.job import Progress
from orchestrator.steps.process import interruptible, uninterruptible
from orchestrator.training.hardware import Hardware

INTERFACE = "ORCHESTRATOR_INTERFACE"
ANNOUNCEMENT = "RAY_HEAD="
"""The batch script waits for a line that starts with this, and then starts the other nodes."""
_SUSPECTS, _BROKEN = "SUSPECT_NODES=", "BROKEN_NODES="
"""As the head stops, it tells the script which nodes to leave out, and on which of them the run cannot go on."""
_NODES = "ORCHESTRATOR_NODES"
_SECONDS_FOR_NODES_TO_JOIN = 600


_TIME = r"(?:(\d{1,4})-)?(\d{1,7})(?::(\d\d?))?(?::(\d\d?))?"
# The script relies on these, or the profile has a key for them.
_OUR_OPTIONS = ("job-name", "nodes", "ntasks", "ntasks-per-node", "signal", "no-requeue", "array", "wrap", "time")


def _check_option(option: str) -> str:
    if not (match := re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", option)):
        raise ValueError(f"should be one long option, such as --qos=high, not {option!r:.60}")
    if match[1] in _OUR_OPTIONS:
        raise ValueError(f"--{match[1]} is set by the script, or by another key of the profile")
    return option


def _check_setup(line: str) -> str:
    for name in re.findall(r"""(\w+)=["']?[^\s$`"']""", line):
        if SECRET_VARIABLE.fullmatch(name):
            raise ValueError(f"would write {name} into the script. Export it before `submit`, or read it from a file")
    return line


Options = list[Annotated[Line, AfterValidator(_check_option)]]


class Allocation(Section):
    partition: Line | None = None
    """By default, the cluster's own default."""
    nodes: Positive = 1
    """The number of machines."""
    cpus: Positive | None = None
    """CPUs on each. By default, the job takes whole machines."""
    memory: Mebibytes | None = None
    """Memory on each. By default, all of a whole machine's, or else the partition's default."""
    time: Annotated[Line, matching(_TIME, "a SLURM time, such as 12:00:00 or 2-00:00:00")] = "24:00:00"
    """The time limit. A run that needs longer is requeued."""
    options: Options = []
    """More `sbatch` options for this job."""

    @property
    def seconds(self) -> int:
        days, *parts = re.fullmatch(_TIME, self.time).groups()  # type: ignore[union-attr]
        units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
        return 86400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))


class GpuAllocation(Allocation):
    gpus: Natural = 1
    """GPUs on each machine. With 0, training runs on the CPUs."""
    gpu_type: Annotated[Line, matching(r"[\w.-]+", "a name such as a100")] | None = None
    """The type in `--gres=gpu:TYPE:N`."""


class Container(Section):
    runtime: Literal["apptainer", "singularity", "pyxis"] = "apptainer"
    """What starts it."""
    image: Line
    """A `.sif` file or an image's name."""
    mounts: list[Line] = []
    """Folders to bind, as `/path` or `/outside:/inside`."""


class SlurmLauncher(Launcher):
    """Submits one batch job, or a CPU job and a GPU job that waits for it."""

    account: Line | None = None
    """The account that is charged."""
    cpu: Allocation | None = None
    """For the stages up to `tokens`."""
    gpu: GpuAllocation | None = None
    """For training and what follows. With only one of the two, that job does everything."""
    setup: list[Annotated[Verbatim, AfterValidator(_check_setup)]] = []
    """Shell lines that run first, such as `module load cuda`. These alone are code, and are not quoted."""
    python: Line | None = None
    """The Python on the nodes. By default the one that runs `submit`, or `python` in a container."""
    container: Container | None = None
    """Runs every node in this container."""
    interface: Annotated[Line, matching(r"[\w.@:-]+", "a name such as ib0")] | None = None
    """The network interface for Ray, NCCL and gloo."""
    options: Options = []
    """More `sbatch` options for both jobs."""
    save_seconds: Annotated[int, Field(ge=1, le=65535)] = 300
    """How long before the time limit the run is told to save."""
    max_requeues: Natural = 100
    """How often a job requeues itself."""

    @property
    def hardware(self) -> Hardware:
        last = self.gpu or self.cpu
        assert last
        each = _gpus(last) or last.cpus
        constraints = re.findall(r"--constraint=(\S+)", " ".join(self.options + last.options))
        cards = [name for name in re.findall(r"[\w.-]+", " ".join(constraints)) if Hardware(True, gpu_name=name).card]
        return replace(
            super().hardware,
            has_gpus=bool(_gpus(last)),
            devices=each and last.nodes * each,
            nodes=last.nodes,
            node_bytes=last.memory and last.memory << 20,
            gpu_name=self.gpu_model or (self.gpu and self.gpu.gpu_type) or next(iter(cards), ""),
            is_allocated=True,
            job_seconds=last.seconds - self.save_seconds if last.seconds else None,
            max_requeues=self.max_requeues,
        )

    @model_validator(mode="after")
    def _check_allocations(self) -> Self:
        if not (self.cpu or self.gpu):
            raise ValueError("needs `cpu`, `gpu` or both, to say what to ask for")
        for name, allocation in {"cpu": self.cpu, "gpu": self.gpu}.items():
            # SLURM may send its signal a minute early.
            if allocation and 0 < allocation.seconds <= self.save_seconds + 60:
                raise ValueError(f"{name}.time leaves no time to work before `save_seconds` ({self.save_seconds})")
        return self

    def scripts(self, job: JobSpec, stages: Collection[str]) -> list[str]:
        early = [stage for stage in CPU_STAGES if stage in stages]
        if self.cpu and self.gpu and early and len(early) < len(stages):
            first = replace(job, until=early[-1], last=False)
            return [batch_script(self, self.cpu, first), batch_script(self, self.gpu, job)]
        allocation = (self.cpu or self.gpu) if len(early) == len(stages) else (self.gpu or self.cpu)
        assert allocation
        return [batch_script(self, allocation, job)]

    def render(self, job: JobSpec, stages: Collection[str]) -> str:
        return "\n# ---- A second job, submitted with --dependency=afterok on the one above ----\n".join(
            self.scripts(job, stages)
        )

    def start(self, job: JobSpec, stages: Collection[str]) -> Handle:
        texts, cluster = self.scripts(job, stages), _cluster_name()
        ids: list[str] = []
        try:
            for text in texts:  # A GPU job that would be refused must not be found out after the CPU job has started.
                _slurm("sbatch", "--test-only", script=text)
            for text in texts:
                after = [f"--dependency=afterok:{ids[-1]}", "--kill-on-invalid-dep=yes"] if ids else []
                ids.append(_slurm("sbatch", "--parsable", *after, script=text).split()[-1].partition(";")[0])
        except RefusedError as error:
            if ids:
                _slurm("scancel", *ids)
            raise InputError(f"SLURM refuses the job: {error}") from None
        output = os.path.join(os.getcwd(), f"{job.job_name}-*.out")
        return Handle(self.kind, ids, {"cluster": cluster, "name": job.job_name}, output)

    @classmethod
    def poll(cls, handle: Handle) -> JobState:
        jobs = _live_jobs(handle)
        running = any(state == "RUNNING" for _, state, _ in jobs)
        detail = "; ".join(f"{job} {state}" + f" ({reason})" * (reason != "None") for job, state, reason in jobs)
        return JobState("running" if running else "queued" if jobs else "ended", detail or "no longer in the queue")

    @classmethod
    def stop(cls, handle: Handle) -> None:
        if jobs := _live_jobs(handle):
            _slurm("scancel", *(job for job, _, _ in jobs))

    @classmethod
    @contextmanager
    def ray_cluster(cls, progress: Progress) -> Iterator[None]:
        """Within this block, this process is connected to a cluster of all the job's nodes."""
        progress.begin("starting Ray")
        share, nodes = share_of(os.environ), int(os.environ["SLURM_JOB_NUM_NODES"])
        add_ray_train_defaults()  # `connect` would add them too late, since the node starts Ray first.
        with started_node(share) as head:
            print(f"{ANNOUNCEMENT}{head.head_address}", flush=True)
            with connect(head.head_address) as compute, interruptible():
                deadline = time.monotonic() + _SECONDS_FOR_NODES_TO_JOIN
                while count_nodes() < nodes and time.monotonic() < deadline:
                    time.sleep(0.25)
                slurm_names = compute.on_every_node(partial(os.getenv, "SLURMD_NODENAME"))
                if len(slurm_names) < nodes:
                    absent = [name for name in os.environ.get(_NODES, "").split() if name not in slurm_names.values()]
                    print(_SUSPECTS + ",".join(absent), flush=True)
                    raise StoppedError(f"{some_of(absent)} did not join Ray at {head.head_address}")
                print(f"Ray is up on {nodes} × {share.cpus} CPUs and {share.gpus} GPUs", file=sys.stderr, flush=True)
                with _naming_bad_nodes(slurm_names):
                    yield

    @classmethod
    def join(cls, head_address: str) -> None:
        with uninterruptible():  # A signal is for the head to act on, which needs this node to save.
            if _answers(head_address):
                with started_node(share_of(os.environ), head_address) as worker:
                    while _answers(head_address):
                        if not worker.is_alive():
                            raise OrchestratorError(f"Ray has died on {socket.gethostname()}")
                        time.sleep(1)


@contextmanager
def _naming_bad_nodes(slurm_names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except (StoppedError, KeyboardInterrupt) as stop:
        broken = set(stop.nodes if isinstance(stop, BadNodesError) else ())
        for label, hosts in ((_SUSPECTS, broken | suspect_nodes()), (_BROKEN, broken)):
            if hosts:
                print(label + ",".join(sorted(slurm_names.get(host, host) for host in hosts)), flush=True)
        raise


_OPTION_VARIABLE = re.compile(r"(SLURMD?|SBATCH|SRUN|SQUEUE|SCANCEL|SCONTROL)_\w+")
_FINDS_THE_CLUSTER = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|SACK_\w+)")
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint", "wckey")


def _slurm(*command: str, script: str = "") -> str:
    """Runs one of SLURM's commands without the variables that it would take for options.

    Those beat a script's directives, and a shell inside another job is full of them. The job inherits what is left.
    """
    defaults = {f"SBATCH_{name.upper()}" for name in _SITE_DEFAULTS if f"\n#SBATCH --{name}=" not in script}
    environment = {
        name: value
        for name, value in os.environ.items()
        if not _OPTION_VARIABLE.fullmatch(name) or _FINDS_THE_CLUSTER.fullmatch(name) or name in defaults
    }
    return call(*command, text=script, environment=environment)


def _live_jobs(handle: Handle) -> list[list[str]]:
    # By name too, since job numbers are used again.
    if _cluster_name() != handle.where["cluster"]:
        raise OrchestratorError(f"this machine is not on the SLURM cluster {handle.where['cluster']}")
    lines = _slurm("squeue", "--noheader", "--all", f"--name={handle.where['name']}", "--format=%i %T %r").splitlines()
    return sorted(job for line in lines if (job := line.split(maxsplit=2))[0] in handle.ids)


def _cluster_name() -> str:
    match = re.search(r"^ClusterName *= *(\S+)", _slurm("scontrol", "show", "config"), re.MULTILINE)
    return match[1] if match else ""


_BODY = """
# A token for this job alone. It is only ever in the environment of the job's own processes.
unset RAY_ADDRESS RAY_AUTH_TOKEN_PATH
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
set +e
ORCHESTRATOR_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export ORCHESTRATOR_NODES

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
said=$(mktemp)
trap 'rm "$said"' EXIT
tee "$said" <&3 &

# A signal ends `wait` too, so this asks again once the head is really gone.
while kill -0 "$head" 2>/dev/null; do wait "$head"; done
wait "$head"
status=$?
wait
if ((status > 128)) && [[ -n ${warned-} ]]; then status=$stopped; fi

# A job that is no longer RUNNING has been cancelled, or SLURM is requeueing it already.
if ((status == stopped && ${SLURM_RESTART_COUNT:-0} < max_requeues)) &&
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    # Bad nodes are left out, unless the job could then never start.
    excluded=$(sed -n "s/^$suspects//p" "$said")
    if [[ $excluded ]]; then
        before=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%x)
        excluded+=${before:+,$before}
        # Where this node may not submit at all, the first test tells nothing.
        if ! sbatch --test-only --exclude="$excluded" "$0" && sbatch --test-only "$0"; then
            echo "SLURM has no room for this job without $excluded"
            grep -q "^$broken" "$said" && exit "$status"
            excluded=
        fi
    fi
    trap '' TERM # Requeueing ends this script, and only a job that is pending can be changed.
    scontrol requeue "$SLURM_JOB_ID"
    if [[ $excluded ]]; then scontrol update "JobId=$SLURM_JOB_ID" "ExcNodeList=$excluded"; fi
fi
exit "$status"
"""


def batch_script(profile: SlurmLauncher, allocation: Allocation, job: JobSpec) -> str:
    variables = profile.env | {VARIABLE: job.to_json()}
    if profile.interface:
        variables = (
            dict.fromkeys((INTERFACE, "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), profile.interface) | variables
        )
    if profile.container and profile.container.runtime == "pyxis":
        # enroot mounts the driver only where these ask for it, and fails on a node that has none.
        devices = "all" if _gpus(allocation) else "void"
        variables = {"NVIDIA_VISIBLE_DEVICES": devices, "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} | variables
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(option)}" for option in _options(profile, allocation, job)),
        "",
        "set -e",
        *profile.setup,
        "",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f"step=({shlex.join(_step(profile, allocation))})",
        f"stopped={StoppedError.exit_status} max_requeues={profile.max_requeues}",
        f"announcement={ANNOUNCEMENT} suspects={_SUSPECTS} broken={_BROKEN}",
    ]
    return "\n".join(lines) + "\n" + _BODY


def _options(profile: SlurmLauncher, allocation: Allocation, job: JobSpec) -> list[str]:
    extra = [*profile.options, *allocation.options]
    named = {option.partition("=")[0] for option in extra}
    gpus = _gpus(allocation)
    kind = f"{allocation.gpu_type}:" if isinstance(allocation, GpuAllocation) and allocation.gpu_type else ""
    whole_memory = not allocation.cpus and not named & {"--mem-per-cpu", "--mem-per-gpu"}
    values = {
        "job-name": job.job_name,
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


def _step(profile: SlurmLauncher, allocation: Allocation) -> list[str]:
    """The arguments of `srun` that start one node."""
    container, arguments = profile.container, ["--whole", "--export=ALL", "--unbuffered", "--input=none"]
    if allocation.cpus:
        arguments.append(f"--cpus-per-task={allocation.cpus}")
    if container and container.runtime == "pyxis":
        mounts = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts)
        arguments += [f"--container-image={container.image}", *[f"--container-mounts={mounts}"] * bool(mounts)]
    elif container:
        binds = [f"--bind={mount}" for mount in container.mounts]
        # Apptainer would evaluate the environment's values as shell.
        arguments += [
            container.runtime,
            "exec",
            "--no-eval",
            *["--nv"] * bool(_gpus(allocation)),
            *binds,
            container.image,
        ]
    # -P, since a folder called `orchestrator` may lie where the job was submitted.
    return [*arguments, profile.python or ("python" if container else sys.executable), "-P", *COMMAND]


def _gpus(allocation: Allocation) -> int:
    return allocation.gpus if isinstance(allocation, GpuAllocation) else 0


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
