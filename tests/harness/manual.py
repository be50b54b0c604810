"""The example requests in the README and the docs."""

import json
import re

from tests.harness.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_TEXT = "".join(page.read_text() for page in PAGES)


def example_jobs():
    blocks = re.findall(r"```json\n(.*?)```", _TEXT, re.S)
    arguments = re.findall(r"""'(\{"input".*?)'""", _TEXT, re.S)
    return [json.loads(text)["input"] for text in blocks + arguments]


def example_curls():
    return re.findall(r"^curl http://localhost:8080.*", _TEXT.replace("\\\n", ""), re.M)
