"""The request errors that need a particular HTTP status, with the `type` that goes with it."""

from worker.errors import RequestError


def not_found(message: str, param: str | None = None) -> RequestError:
    return RequestError(message, 404, "NotFoundError", param)


def too_large(message: str, param: str | None = None) -> RequestError:
    return RequestError(message, 413, "PayloadTooLargeError", param)


def internal(message: str) -> RequestError:
    return RequestError(message, 500, "InternalServerError")
