"""Count the values in JSON text without parsing it, which can take 30 times its size in memory."""

import json

from worker.api import failures
from worker.errors import RequestError

# Parsing a number costs about a tenth as much as parsing a string, a list or an object.
NUMBERS_PER_VALUE = 10
_LONGEST_NUMBER = 400  # In digits. The time to parse or print a number is quadratic in its length.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")


def require_few_values(data: bytes, limit: int) -> None:
    """Raise `RequestError` if the JSON has over `limit` values. Keys count as strings.

    Invalid JSON is left for the parser to refuse.
    """
    if len(data) <= limit:
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    # With the escapes removed, every remaining quote starts or ends a string.
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    values = data.count(b'"') // 2
    if values <= limit:
        outside = b'"'.join(data.split(b'"')[::2])
        values += outside.count(b"[") + outside.count(b"{")
        # A float takes five times as long to parse as an integer.
        fractions = sum(map(outside.count, (b".", b"e", b"E")))
        values = max(values, outside.count(b",") // NUMBERS_PER_VALUE, fractions // 2)
        if values <= limit and b"0" * (_LONGEST_NUMBER + 1) in outside.translate(_DIGITS_TO_ZERO):
            raise RequestError(f"The request holds a number of over {_LONGEST_NUMBER} digits.")
    if values > limit:
        raise failures.too_large(
            f"The request holds over {limit} keys, strings, lists and objects, or over "
            f"{limit * NUMBERS_PER_VALUE} whole numbers (MAX_JSON_VALUES)."
        )
