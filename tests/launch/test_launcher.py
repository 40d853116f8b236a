import codecs
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from orchestrator.cli.cluster import job
from orchestrator.compute.cluster import SUPPORTED_RAY
from orchestrator.config.section import Section
from orchestrator.errors import InputError
from orchestrator.launch.launcher import load_profile
from orchestrator.launch.slurm import Allocation
from orchestrator.launch.status import status_of
from orchestrator.launch.submit import dry_run, load_work, start_job
from orchestrator.plugins import VARIABLE, Handle, JobSpec, JobState, Launcher
from orchestrator.store.folder import Folder
from tests.support.ranks import ROOT

KINDS = ("ray", "slurm", "kubernetes")
KUBERNETES = "kind: kubernetes\nimage: a\ncpu: {}\n"
SLURM = "kind: slurm\ncpu: {}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "p.yaml: kind: should name the launcher; the choices are ray, slurm, kubernetes"),
        ("kind: slurn", "p.yaml:1: kind: should name the launcher; did you mean 'slurm'?"),
        ("kind: absent:Launcher", "p.yaml:1: kind: absent:Launcher cannot be imported"),
        ("kind: ray\naccount: a", "p.yaml:2: account: unknown key"),
        ("kind: ray\naddress: 10.0.0.1:6379", "p.yaml:2: address: should be the dashboard's URL"),
        ("kind: ray\naddress: http://me:pw@head", "p.yaml:2: address: holds a secret"),
        ("kind: ray\nenv: {AWS_SECRET_ACCESS_KEY: a}", "p.yaml:2: env: AWS_SECRET_ACCESS_KEY is a secret"),
        ("kind: ray\nenv: {AWS_SESSION_TOKEN: a}", "AWS_SESSION_TOKEN is a secret"),
        ("kind: ray\nenv: {RAY_AUTH_MODE: disabled}", "token authentication stays on"),
        ("kind: ray\nenv: {'A;B': a}", "'A;B' is not the name of an environment variable"),
        ("kind: slurm", "needs `cpu`, `gpu` or both"),
        (SLURM + "gpu:\n  node: 2", "p.yaml:4: gpu.node: unknown key; did you mean 'nodes'?"),
        (SLURM + "gpu: {time: 2h}", "gpu.time: should be a SLURM time"),
        (SLURM + "gpu: {time: '05:00'}", "gpu.time leaves no time to work"),
        (SLURM + "gpu: {memory: 64}", "gpu.memory: should be a size such as"),
        (SLURM + 'account: "a\\n#SBATCH -x"', "account: should be one line"),
        (SLURM + "options: [-N 2]", "options.0: should be one long option"),
        (SLURM + "options: [--no-requeue]", "--no-requeue is set by the script"),
        (SLURM + "setup: [export HF_TOKEN=abc]", "would write HF_TOKEN into the script"),
        (KUBERNETES + "retries: -1", "p.yaml:4: retries: should be greater than or equal to 0"),
        (KUBERNETES + "head: {spot: true}", "head.spot: unknown key"),
        (KUBERNETES + "head: {node_selector: {karpenter.sh/capacity-type: spot}}", "would end with the head"),
        (KUBERNETES + "secret: My_Secret", "secret: should be a name"),
        (KUBERNETES + "gpu: {memory: 8G, shared_memory: 8G}", "less than `memory`"),
        (KUBERNETES + "gpu: {tolerations: [{operator: Exists, value: a}]}", "needs either a `key`"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_profile(str(tmp_path / "p.yaml"))


def test_values_keep_their_spelling_and_a_secret_may_be_read_from_a_file(tmp_path):
    text = SLURM + "account: 0012\nenv: {A: 1.10, B: true}\nsetup: ['export HF_TOKEN=$(cat ~/t)']\nupload_limit: 2Gi"
    (tmp_path / "p.yaml").write_text(text)
    profile = load_profile(str(tmp_path / "p.yaml"))
    assert (profile.account, profile.env, profile.upload_limit) == ("0012", {"A": "1.10", "B": "true"}, 2048)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("90", 5400), ("2:30", 150), ("1:02:03", 3723), ("1-2", 93600), ("1-2:03", 93780), ("1-0:00:01", 86401)],
)
def test_each_of_slurms_ways_to_write_a_time(time, seconds):
    assert Allocation(time=time).seconds == seconds


@pytest.mark.parametrize("kind", KINDS)
def test_a_shipped_profile_reads_the_same_from_windows_and_with_its_comments_switched_on(tmp_path, kind):
    shipped = ROOT / "cluster" / f"{kind}.yaml"
    (tmp_path / "windows.yaml").write_bytes(
        codecs.BOM_UTF16_LE + (shipped.read_text() + "\n\n").replace("\n", "\r\n").encode("utf-16-le")
    )
    assert load_profile(str(tmp_path / "windows.yaml")) == load_profile(str(shipped))
    (tmp_path / "all.yaml").write_text(re.sub(r"(?m)^( *)# (?=\w+:|  - )", r"\1", shipped.read_text()))
    assert load_profile(str(tmp_path / "all.yaml")).model_fields_set > load_profile(str(shipped)).model_fields_set


@pytest.mark.parametrize("kind", KINDS)
def test_the_manual_names_every_key(kind):
    manual = (ROOT / "docs" / f"{kind}.md").read_text() + (ROOT / "docs" / "clusters.md").read_text()
    sections = [load_profile(str(ROOT / "cluster" / f"{kind}.yaml"))]
    for section in sections:
        sections += [value for _, value in section if isinstance(value, Section)]
        assert [name for name in type(section).model_fields if f"`{name}`" not in manual] == []


def test_the_ray_that_we_ask_of_a_cluster_is_the_one_that_we_depend_on():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (ray,) = (Requirement(entry).specifier for entry in dependencies if entry.startswith("ray"))
    assert tuple(f"2.{minor}" for minor in range(100) if f"2.{minor}.0" in ray) == SUPPORTED_RAY


class Spool(Launcher):
    """A launcher from outside the package, whose queue is a folder."""

    folder: str

    def render(self, job, stages):
        return job.to_json()

    def start(self, job, stages):
        Folder(self.folder).write(job.job_name, self.render(job, stages).encode())
        return Handle(self.kind, [job.job_name], {"folder": self.folder}, "nowhere")

    @classmethod
    def poll(cls, handle):
        return JobState("queued" if Folder(handle.where["folder"]).exists(handle.ids[0]) else "ended", "spooled")

    @classmethod
    def join(cls, head_address):
        print(f"joining {head_address}")


def test_a_launcher_from_outside_renders_starts_and_is_polled(tmp_path):
    (tmp_path / "p.yaml").write_text(f"kind: {__name__}:Spool\nfolder: {tmp_path}/queue")
    profile, run = load_profile(str(tmp_path / "p.yaml")), Folder(f"{tmp_path}/runs/a")
    assert JobSpec.from_json(dry_run(load_work("quickstart", [], None, False), profile)).launcher == profile.kind
    start_job(JobSpec("run", {}, run.url, profile.kind), profile, {"train"})
    assert (status_of(run)["state"], status_of(run)["job"]["state"]) == ("queued", "spooled")


def test_a_further_node_joins_through_the_jobs_own_launcher(monkeypatch, capsys):
    monkeypatch.setenv(VARIABLE, JobSpec("run", {}, "store/runs/a", f"{__name__}:Spool").to_json())
    job(join="head:1")
    assert capsys.readouterr().out == "joining head:1\n"
    monkeypatch.setenv(VARIABLE, JobSpec("run", {}, "store/runs/a", "ray").to_json())
    with pytest.raises(InputError, match="takes no --join"):
        job(join="head:1")


def test_components_that_rays_dashboard_would_not_take_are_refused(tmp_path, monkeypatch):
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    from orchestrator import registry

    monkeypatch.setattr(registry, "plugin_paths", lambda: [tmp_path])
    profile, spec = load_profile(str(ROOT / "cluster/ray.yaml")), JobSpec("run", {}, "store/runs/a", "ray")
    with (tmp_path / ".weights").open("wb") as file:
        file.truncate(DASHBOARD_CLIENT_MAX_SIZE - (4 << 20))
    assert "working_dir" in profile.render(spec, {"train"})
    (tmp_path / ".weights").rename(tmp_path / "weights")
    with pytest.raises(InputError, match=f"96 MiB, of which {tmp_path}/weights is the most"):
        profile.render(spec, {"train"})


def test_a_ray_job_brings_the_users_modules_and_packages(tmp_path, monkeypatch):
    from orchestrator import registry
    from orchestrator.compute import jobs_api
    from orchestrator.launch.ray import RayLauncher

    (tmp_path / "package").mkdir()
    for name in ("package/inner.py", "single.py"):
        (tmp_path / name).touch()
    sent = set()

    def submit(name, command, bundle, env):
        sent.update(str(path.relative_to(bundle)) for path in Path(bundle).rglob("*"))

    monkeypatch.setattr(registry, "plugin_paths", lambda: [tmp_path / "package", tmp_path / "single.py"])
    monkeypatch.setattr(jobs_api, "JobsApi", lambda address: SimpleNamespace(check_version=list, submit=submit))
    handle = RayLauncher(kind="mylab:OurRay").start(JobSpec("run", {}, "store/runs/a", "mylab:OurRay"), {"train"})
    assert handle.launcher == "mylab:OurRay"  # A subclass is polled and stopped through its own methods.
    assert {"package/inner.py", "single.py", "orchestrator/registry.py", "job.json"} <= sent
