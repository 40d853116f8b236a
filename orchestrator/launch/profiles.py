"""What all cluster profiles share, and the one for a Ray cluster."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from orchestrator.config.section import Section, Spelt
from orchestrator.store.filesystem import without_secrets

SECRET_VARIABLE = re.compile(r"(\w*_)?(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|ACCOUNT|SECRET)_?KEY)", re.IGNORECASE)
_MEBIBYTES = {"m": 1, "g": 1 << 10, "t": 1 << 20}


def matching(pattern: str, expectation: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {expectation}, not {text!r:.60}")
        return text

    return AfterValidator(check)


def _without_secret(text: str) -> str:
    if without_secrets(text) != text:
        raise ValueError("holds a secret, which would be written into the job. Leave it to the nodes' environment")
    return text


def _as_spelt(value: Any) -> Any:
    return value.text if isinstance(value, Spelt) else str(value).lower() if isinstance(value, bool) else value


def _mebibytes(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt])i?b?", str(value), re.IGNORECASE)
    if not match or not (size := int(float(match[1]) * _MEBIBYTES[match[2].lower()])):
        raise ValueError(f"should be a size such as 512M or 64G, not {value!r:.60}")
    return size


def _check_variables(variables: dict[str, str]) -> dict[str, str]:
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"{name!r:.60} is not the name of an environment variable")
        if SECRET_VARIABLE.fullmatch(name):
            raise ValueError(f"{name} is a secret, and would be written into the job. Leave it to the nodes")
        if name == "RAY_AUTH_MODE":
            raise ValueError("RAY_AUTH_MODE is not for a profile to set: Ray's token authentication stays on")
    return variables


Words = Annotated[str, BeforeValidator(_as_spelt), AfterValidator(_without_secret)]
"""Text that is written into a script or a manifest, just as it was spelt."""
Line = Annotated[Words, matching(r"[^\x00-\x1f\x7f]+", "one line of text")]
Mebibytes = Annotated[int, BeforeValidator(_mebibytes)]
"""Written as `64G`, `64Gi`, `64GB` or `64GiB`, which all mean 2 to the power of 36 bytes, as they do to SLURM."""
Positive = Annotated[int, Field(ge=1, le=1_000_000)]
Natural = Annotated[int, Field(ge=0, le=1_000_000)]


class BaseProfile(Section):
    env: Annotated[dict[str, Words], AfterValidator(_check_variables)] = {}
    """Environment variables for every node, such as `AWS_ENDPOINT_URL`. Secrets are refused."""
    upload_limit: Mebibytes = Field("1G")  # type: ignore[assignment]
    """A local input of up to this size is copied into the store. The nodes must see a larger one where it is."""
    cluster_only: list[Line] = []
    """Folders and URLs that the nodes reach and this machine may not. `submit` neither checks nor uploads them."""

    @property
    def most_ranks(self) -> int | None:
        """How many workers training could have, where the profile says."""
        return None


class RayProfile(BaseProfile):
    kind: Literal["ray"]
    address: Annotated[Line, matching(r"https?://\S+", "the dashboard's URL, such as http://10.0.0.1:8265")] = (
        "http://127.0.0.1:8265"
    )
    """The head's dashboard."""
    python: Line = "python"
    """The Python on the head."""
    gpus: Natural | None = None
    """The GPUs to wait for, where their nodes start later and Ray's autoscaler does not know of them."""
    retries: Natural = 3
    """How often the job resumes a run that has lost its store or its machines."""
