"""The example requests in the README and the docs."""

import json
import re
import shlex

from tests.harness.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_TEXT = "".join(page.read_text() for page in PAGES)


def example_jobs():
    blocks = re.findall(r"```json\n(.*?)```", _TEXT, re.S)
    arguments = re.findall(r"""'(\{"input".*?)'""", _TEXT, re.S)
    return [json.loads(text)["input"] for text in blocks + arguments]


def example_variables(page):
    """The variables that the first shell example of a page sets."""
    block = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]
    return dict(shlex.split(line)[0].split("=", 1) for line in re.findall(r"(?m)^\w+=.*", block))


def example_curls():
    return re.findall(r"^curl http://localhost:8080.*", _TEXT.replace("\\\n", ""), re.M)
