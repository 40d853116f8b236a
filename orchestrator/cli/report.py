"""`orchestrator report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import Json, show
from orchestrator.errors import InputError

Address = Annotated[str, typer.Argument(metavar="RUN", help="<store>/runs/<name>, or <store>/studies/<name>.")]
Output = Annotated[Path | None, typer.Option(metavar="DIR", help="Where to put the files. By default, beside the run.")]


def report(run: Address, output: Output = None, as_json: Json = False) -> None:
    """Write report.html and report.json for a run or a study, finished or not."""
    from orchestrator.report.pages import PAGE, report_files
    from orchestrator.report.runs import report_of
    from orchestrator.store.filesystem import absolute
    from orchestrator.store.folder import Folder
    from orchestrator.store.retries import first_contact
    from orchestrator.studies.analysis import RECORD, analyse

    address = absolute(run).rstrip("/")
    with first_contact(f"{run} cannot be read"):
        is_study = Folder(address).exists(RECORD)
    content = analyse(address) if is_study else report_of(address)
    target = Folder(str(output.absolute()) if output else address)
    try:
        for name, data in report_files(content).items():
            target.write(name, data)
    except OSError as error:
        raise InputError(
            f"{target.url} cannot be written: {error.strerror}. Name another folder with --output"
        ) from None
    show({"report": target.url, "finished": content["finished"]}, target.url_of(PAGE), as_json)
