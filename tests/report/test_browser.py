import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from orchestrator.steps.job import Progress
from orchestrator.studies.design import load_study
from orchestrator.studies.sweep import Sweep
from tests.corpus.helpers import ENGLISH, write_jsonl
from tests.support.cli import status_of
from tests.support.jobs import InProcess
from tests.support.shared import unavailable

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def pages(reported, workshop, hostile, tmp_path_factory):
    file = tmp_path_factory.mktemp("study") / "rates.yaml"
    file.write_text(
        f"base: {workshop.file}\nquestion: '{hostile}'\nseeds: [0, 1]\nvary: {{train.learning_rate: [1e-2, 1e-6]}}"
    )
    study = load_study(str(file), [f"store={workshop.new_store()}", "train.steps=3"])
    folder = Sweep(study).execute(Progress(), cluster=lambda: nullcontext(InProcess(ranks=1)))["report"]
    texts = write_jsonl(file.parent / "a.jsonl", [hostile, ENGLISH])
    assert (
        status_of(
            ["preview", workshop.file, f"corpus.sources=[{texts}]", "corpus.filters=[gopher]", "--output", file.parent]
        )
        == 0
    )
    return {
        "run": Path(reported.stages["report"]["url"], "report.html"),
        "study": Path(folder, "report.html"),
        "preview": file.parent / "preview.html",
    }


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        unavailable("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("kind", ["run", "study", "preview"])
def test_the_page_loads_nothing_logs_nothing_and_fits(pages, browser, hostile, kind, width):
    page, requests, messages = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", messages.append)
    page.goto(pages[kind].as_uri(), wait_until="networkidle")
    for summary in page.locator("summary").all():
        summary.click()
    assert (requests, messages) == ([pages[kind].as_uri()], [])
    assert page.title() != "taken"
    assert hostile in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("pre" if kind == "preview" else "svg.plot").first.bounding_box()["width"] > 250
