"""Run the examples of docs/tasks.md."""

import re

from tests.harness.processes import ROOT


def run_example(heading, url):
    """Returns the example's `result`."""
    page = (ROOT / "docs/tasks.md").read_text().replace("http://localhost:8080", url)
    names = {}
    for text in (page, page.partition(f"\n## {heading}\n")[2]):
        exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    return names["result"]
