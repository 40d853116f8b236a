"""What the manual shows in its blocks of code."""

import re
import shlex

from tests.support.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(*languages):
    pattern = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    return [(page, text) for page in PAGES for text in re.findall(pattern, page.read_text(), re.S | re.M)]


def commands():
    """Each `orchestrator` command's page, and its words after the first."""
    return [
        (page, shlex.split(line.removeprefix("$ "), comments=True)[1:])
        for page, text in blocks("sh", "console")
        for line in text.replace("\\\n", " ").splitlines()
        if line.removeprefix("$ ").startswith("orchestrator ")
    ]
