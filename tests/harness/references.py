"""Packages that tests compare with. They lie apart, since their mere presence slows transformers'
import, and so every start that is timed."""

import sys

from tests.harness.processes import ROOT

FOLDER = ROOT / ".venv" / "references"  # The same for every engine that is tested.


def sentence_transformers():
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    import sentence_transformers

    return sentence_transformers
