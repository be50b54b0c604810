"""Packages that tests compare with. They are installed outside site-packages, where they would slow
the import of transformers, and with it every start that is timed."""

import os
import subprocess
import sys
from pathlib import Path

from tests.harness.processes import ROOT

# `make install` fills both folders.
FOLDER = Path(sys.prefix, "references")
TRANSFORMERS_4 = Path(sys.prefix, "transformers-4")


def sentence_transformers():
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    import sentence_transformers

    return sentence_transformers


def run(transformers, script, *arguments):
    """Run a script in a Python that has trl and this major release of transformers."""
    folders = [TRANSFORMERS_4] * (transformers == 4) + [FOLDER]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = list(map(str, [sys.executable, script, *arguments]))
    ended = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr[-4000:]
    return ended.stdout
