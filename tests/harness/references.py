"""Packages that tests compare with. They are installed outside site-packages, where they would slow
the import of transformers, and with it every start that is timed."""

import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "references")  # `make install` fills it.


def sentence_transformers():
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    import sentence_transformers

    return sentence_transformers
