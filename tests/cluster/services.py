"""Real Ray, SLURM and Kubernetes, started on the test's machines or on its loopback."""

import gzip
import json
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import requests

from tests.support.ranks import free_ports
from tests.support.seaweed import SERVICES
from tests.support.waiting import until

BIN = Path(sys.executable).parent
QUICK_TO_PLAN = ("quickstart", "model.config=null", "corpus.sources=[{docstrings: [rich]}]")


class RayCluster:
    """Started as the manual says, with one CPU on each node."""

    def __init__(self, add_machine, token):
        self._add_machine, self._headers = add_machine, {"Authorization": f"Bearer {token}"}
        self.head = self._start("--head", "--include-dashboard=true", "--dashboard-host=0.0.0.0")
        self.address = f"http://{self.head.ip}:8265"
        self.wait_for(self.head)

    def add_worker(self):
        return self._start(f"--address={self.head.ip}:6379")

    def wait_for(self, machine):
        def is_alive():
            try:
                return (machine.ip, "ALIVE") in [(node["node_ip"], node["state"]) for node in self.list("nodes")]
            except (requests.RequestException, KeyError, TypeError):
                return False

        until(is_alive, what=(machine.disk / "ray.log").read_text)
        return machine

    def get(self, path):
        return requests.get(f"{self.address}{path}", headers=self._headers, timeout=30).json()

    def list(self, kind):
        return self.get(f"/api/v0/{kind}?limit=10000")["data"]["result"]["result"]

    def _start(self, *options):
        machine = self._add_machine()
        sizes = ("--num-cpus=1", "--object-store-memory=200000000", f"--node-ip-address={machine.ip}")
        machine.ray = machine.start("ray.log", BIN / "ray", "start", "--block", *sizes, *options)
        return machine


SLURM_CONF = """
ClusterName=lab
SlurmctldHost=n1({first.ip})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation=/tmp/state
SlurmctldPidFile=/tmp/slurmctld.pid
SlurmdSpoolDir=/tmp/spool
SlurmdPidFile=/tmp/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=5
NodeName=n1 NodeAddr={first.ip} CPUs=2 RealMemory=8000
NodeName=n2 NodeAddr={second.ip} CPUs=2 RealMemory=8000
NodeName=n3 NodeAddr={spare.ip} CPUs=2 RealMemory=8000 Weight=2
PartitionName=normal Nodes=n[1-2] Default=YES PriorityTier=1 GraceTime=180
PartitionName=urgent Nodes=n[1-2] PriorityTier=2
PartitionName=wide Nodes=ALL PriorityTier=1
"""


def start_slurm(folder, first, second, spare):
    """`folder` is shared by the machines, and `SLURM_CONF` must name the file `slurm.conf` in it."""
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, first=first, second=second, spare=spare))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    first.run("mungekey", "--create", "--keyfile=/tmp/munge.key")
    files = [f"--{name}-file=/tmp/munge.{name}" for name in ("key", "pid", "seed")]
    first.start("munge.log", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    until((folder / "munge.socket").exists, 30, (first.disk / "munge.log").read_text)
    (first.disk / "state").mkdir()
    first.start("slurmctld.log", "slurmctld", "-D")
    for machine in (first, second, spare):
        (machine.disk / "spool").mkdir()
        machine.start("slurmd.log", "slurmd", "-D")

    def are_idle():
        return subprocess.run(["sinfo", "-h", "-p", "wide", "-o", "%D %t"], capture_output=True).stdout == b"3 idle\n"

    until(are_idle, 60, lambda: (first.disk / "slurmctld.log").read_text() + (first.disk / "slurmd.log").read_text())


def kubectl(*words, text=None, check=True):
    done = subprocess.run([SERVICES / "kubectl", *words], input=text, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done


@contextmanager
def kubernetes(folder, schema):
    """An API server that knows RayJobs, with no operator and no nodes. `KUBECONFIG` must name `folder`/config."""
    token, (client, peer, port) = secrets.token_hex(16), free_ports(3)
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True, capture_output=True)
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
    config = {
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "tester", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "tester"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    options = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": f"http://127.0.0.1:{client}",
            "advertise-client-urls": f"http://127.0.0.1:{client}",
            "listen-peer-urls": f"http://127.0.0.1:{peer}",
        },
        "kube-apiserver": {
            "etcd-servers": f"http://127.0.0.1:{client}",
            "cert-dir": folder,
            "bind-address": "127.0.0.1",
            "advertise-address": "10.77.0.1",
            "secure-port": port,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-cluster-ip-range": "10.96.0.0/24",
            "service-account-key-file": folder / "key.pem",
            "service-account-signing-key-file": folder / "key.pem",
            "service-account-issuer": "lab",
        },
    }
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for program, values in options.items():
            command = [SERVICES / program, *(f"--{name}={value}" for name, value in values.items())]
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)

        def answers(*words):
            return lambda: (folder / "apiserver.crt").exists() and not kubectl(*words, check=False).returncode

        until(answers("get", "namespace", "default"), what=(folder / "log").read_text)
        kubectl("apply", "--server-side", "--filename=-", text=gzip.decompress(schema.read_bytes()).decode())
        until(answers("get", "rayjobs"))
        yield
