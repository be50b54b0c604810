"""Run the Python examples of the manual."""

import re

from tests.harness.processes import ROOT


def run_example(heading, url, page="tasks.md"):
    """Run the page's first example, and then the heading's. Returns their `result`."""
    page = (ROOT / "docs" / page).read_text().replace("http://localhost:8080", url)
    names = {}
    for text in (page, page.partition(f"\n## {heading}\n")[2]):
        exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    return names["result"]
