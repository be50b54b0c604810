"""Count the values in JSON text without building them, which can take 30 times the text's size."""

import json

from worker.errors import RequestError

NUMBERS_PER_VALUE = 10  # A number costs about a tenth of a string, a list or an object.
_LONGEST_NUMBER = 400  # Reading and writing one takes time in the square of its length.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")


def require_few_values(data: bytes, limit: int) -> None:
    """Keys count as strings. What is not JSON is left for the parser to refuse."""
    if len(data) <= limit:
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    data = data.replace(b"\\\\", b"").replace(
        b'\\"', b""
    )  # Now each quote ends or starts a string.
    values = data.count(b'"') // 2
    if values <= limit:
        outside = b'"'.join(data.split(b'"')[::2])
        values += outside.count(b"[") + outside.count(b"{")
        fractions = sum(map(outside.count, (b".", b"e", b"E")))  # Five times as slow to read.
        values = max(values, outside.count(b",") // NUMBERS_PER_VALUE, fractions // 2)
        if values <= limit and b"0" * (_LONGEST_NUMBER + 1) in outside.translate(_DIGITS_TO_ZERO):
            raise RequestError(f"The request holds a number of over {_LONGEST_NUMBER} digits.")
    if values > limit:
        raise RequestError(
            f"The request holds over {limit} keys, strings, lists and objects, or over "
            f"{limit * NUMBERS_PER_VALUE} whole numbers (MAX_JSON_VALUES).",
            413,
            "PayloadTooLargeError",
        )
