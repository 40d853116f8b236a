"""Runs the `orchestrator` command in this process, with the ranks on gloo in place of Ray."""

from contextlib import nullcontext
from unittest import mock

from orchestrator.cli.main import app
from tests.support.jobs import InProcess


def status_of(words):
    with mock.patch("orchestrator.compute.cluster.connect", lambda: nullcontext(InProcess())):
        return app(list(map(str, words)), standalone_mode=False) or 0
