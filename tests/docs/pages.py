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


def write_extending_example(folder):
    """The files that docs/extending.md shows, each under the name in its first line, and a table for its task."""
    for page, text in blocks("python", "yaml"):
        if page.name == "extending.md" and (name := re.match(r"# (\S+\.(py|yaml))\n", text)):
            (folder / name[1]).parent.mkdir(exist_ok=True)
            (folder / name[1]).write_text(text)
    (folder / "stars.tsv").write_text("text\tlabel\n" + "".join(f"a {n} star text\t{n % 5 + 1}\n" for n in range(12)))
