"""Encode the record of an endpoint's previous version, which is stored with the endpoint.

The text has only characters that a RunPod variable and an AWS tag both allow.
"""

import base64
import json
import zlib
from typing import Any

from worker.deploy.command import DeployError

FORMAT = 1


def encode(record: dict[str, Any]) -> str:
    return f"{FORMAT}:{base64.b64encode(zlib.compress(json.dumps(record).encode(), 9)).decode()}"


def decode(text: str) -> dict[str, Any] | None:
    """Return the record, or None if the text is empty or damaged."""
    version, _, content = text.partition(":")
    if version.isdecimal() and int(version) > FORMAT:
        raise DeployError("A newer llm-worker has deployed this endpoint. Upgrade this one.")
    try:
        return dict(json.loads(zlib.decompress(base64.b64decode(content))))
    except (ValueError, TypeError, zlib.error):
        return None
