"""Reads a cluster profile, with the messages that a config gets."""

from __future__ import annotations

from pydantic import ValidationError

from orchestrator.config import yaml_reader
from orchestrator.config.loading import _key_of, read_config
from orchestrator.config.schema import Origins
from orchestrator.errors import InputError, did_you_mean
from orchestrator.launch.kubernetes_profile import KubernetesProfile
from orchestrator.launch.profiles import RayProfile
from orchestrator.launch.slurm_profile import SlurmProfile
from orchestrator.store.filesystem import absolute

Profile = RayProfile | SlurmProfile | KubernetesProfile

_KINDS: dict[str, type[Profile]] = {"ray": RayProfile, "slurm": SlurmProfile, "kubernetes": KubernetesProfile}


def load_profile(name: str) -> Profile:
    document = yaml_reader.parse(read_config(absolute(name), name), name, base="")
    origins = Origins(name, {key: f"{name}:{line}" for key, line in document.lines.items()})
    data = document.value if isinstance(document.value, dict) else {}
    problems = [f"{name}:{line}: {message}" for line, message in document.problems]
    profile = None
    if (kind := _KINDS.get(str(data.get("kind")))) is None:
        problems.append(origins.blame("kind", f"should name the launcher; {did_you_mean(data.get('kind'), _KINDS)}"))
    else:
        try:
            profile = kind.model_validate({key: value for key, value in data.items() if value is not None})
        except ValidationError as failure:
            problems += [origins.blame(_key_of(error["loc"], data), error["msg"]) for error in failure.errors()]
    if problems or profile is None:
        heading = [f"the profile has {len(problems)} mistakes:"] if len(problems) > 1 else []
        raise InputError("\n  ".join(heading + problems))
    return profile
