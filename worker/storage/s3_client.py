"""Send requests to S3, and turn its failures into the worker's errors."""

import base64
import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from worker import backoff
from worker.errors import HostError, ModelError, SettingsError, StartupError
from worker.storage.checksums import Checksum, Expected
from worker.storage.transfer import CONNECTIONS, Blocks, Outage, is_transient_status

Objects = dict[str, list[Any]]  # Maps a key, without the prefix, to [size, ETag].

_SILENCE_SECONDS = 15
_MD5 = re.compile(r'"?(?P<hash>[0-9a-f]{32})(-(?P<parts>\d{1,5}))?"?')
_CHECKSUM = re.compile(r"(?P<hash>([A-Za-z0-9+/]{4})+([A-Za-z0-9+/=]{4})?)(-(?P<parts>\d{1,5}))?")
_ACCESS = "Give the role s3:ListBucket and s3:GetObject, or set AWS_ACCESS_KEY_ID."
_CORRECT_VARIABLES = "Correct the AWS_* variables."
_REMEDIES = {
    "InvalidObjectState": "Restore the objects from the archive storage class.",
    "PermanentRedirect": "Set AWS_DEFAULT_REGION to the bucket's region.",
    "AuthorizationHeaderMalformed": "Set AWS_DEFAULT_REGION to the bucket's region.",
    "InvalidAccessKeyId": "Correct AWS_ACCESS_KEY_ID.",
    "SignatureDoesNotMatch": "Correct AWS_SECRET_ACCESS_KEY.",
}


class Replaced(HostError):
    """An object has changed or disappeared since it was listed."""


class Missing(ModelError):
    """The bucket or the key does not exist."""


class TokenRefused(ModelError):
    """S3 refused the session token. Retrying will not help, but a cached copy may be served."""


class Client:
    def __init__(self, bucket: str, what: str) -> None:
        self.bucket = bucket
        self.what = what
        self._hashed: set[str] = set()  # The keys for which `checksums` has returned a hash.

    @cached_property
    def _s3(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(
            connect_timeout=5,
            read_timeout=_SILENCE_SECONDS,
            # boto3 must not retry, because `transfer.Retries` does so and can resume a download.
            retries={"total_max_attempts": 1},
            max_pool_connections=CONNECTIONS,
        )
        try:
            return boto3.client("s3", config=config)
        except ValueError as error:
            raise SettingsError(f"{error}.", _CORRECT_VARIABLES) from None

    def connect(self) -> None:
        """Create the boto3 client now, because several threads cannot safely do so at once."""
        with self._translating_errors():
            _ = self._s3

    def about(self, what: str) -> "Client":
        """Return a client that shares this one's connections, and whose errors speak of `what`."""
        other = copy.copy(self)
        other.what, other._hashed = what, set()
        return other

    def list_folder(self, prefix: str) -> dict[str, tuple[int, str, float]]:
        """Return the size, ETag and Unix time of the first 1,000 objects right under `prefix`."""
        with self._translating_errors():
            page = self._s3.list_objects_v2(Bucket=self.bucket, Prefix=prefix, Delimiter="/")
        items = {item["Key"].removeprefix(prefix): item for item in page.get("Contents", ())}
        return {
            name: (item["Size"], item["ETag"], item["LastModified"].timestamp())
            for name, item in items.items()
            if name
        }

    def list(self, prefix: str) -> Objects:
        with self._translating_errors():
            pages = self._s3.get_paginator("list_objects_v2")
            return {
                item["Key"].removeprefix(prefix): [item["Size"], item["ETag"]]
                for page in pages.paginate(Bucket=self.bucket, Prefix=prefix)
                for item in page.get("Contents", ())
                # Skip the keys ending in a slash, by which the AWS console marks folders.
                if not item["Key"].endswith("/")
            }

    def head(self, key: str) -> Objects:
        """Return the size and ETag of one object, as a listing whose only key is ""."""
        from botocore.exceptions import ClientError

        with self._translating_errors():
            try:
                head = self._s3.head_object(Bucket=self.bucket, Key=key)
            except ClientError as error:
                # The response to a HEAD has no body that gives the reason for a refusal. Send a
                # GET, which raises an error with the reason.
                if _status(error) in (400, 403):
                    self._s3.get_object(Bucket=self.bucket, Key=key, Range="bytes=0-0")
                raise
        return {"": [head["ContentLength"], head["ETag"]]}

    def checksums(self, key: str, etag: str, size: int) -> Expected:
        """Return the hash that S3 states for an object, if it states one that Python can compute.

        The ETag is an MD5, unless the object is encrypted with KMS or lies in a directory bucket.
        Such an object may have a checksum from its upload.
        """

        def head(**options: object) -> Any:
            with self._translating_errors(listed=key):
                return self._s3.head_object(Bucket=self.bucket, Key=key, IfMatch=etag, **options)

        def part_size(number: int) -> int:
            return int(head(PartNumber=number)["ContentLength"])

        def checksum(algorithm: str, value: str, count: str | None) -> Expected:
            parts = _part_sizes(size, int(count), part_size) if count else ()
            if count and sum(parts) != size:
                return ()
            self._hashed.add(key)
            return [Checksum(algorithm, value, parts=parts)]

        # The answer to a HEAD does not say why it was refused. The download's own requests will.
        with contextlib.suppress(ModelError):
            is_plain = head().get("ServerSideEncryption", "AES256") == "AES256"
            if is_plain and not self.bucket.endswith("--x-s3") and (md5 := _MD5.fullmatch(etag)):
                return checksum("md5", md5["hash"], md5["parts"])
            stated = head(ChecksumMode="ENABLED")
            for algorithm in ("sha256", "sha1", "crc32"):
                if found := _CHECKSUM.fullmatch(stated.get(f"Checksum{algorithm.upper()}", "")):
                    return checksum(
                        algorithm, base64.b64decode(found["hash"]).hex(), found["parts"]
                    )
        return ()

    def read(self, key: str, etag: str, start: int, end: int) -> Blocks:
        from botocore.exceptions import FlexibleChecksumError

        # botocore checks some whole objects itself. Our check of a hash also fetches them again.
        left_to_us = [FlexibleChecksumError] if key in self._hashed else []
        part = {"Key": key, "IfMatch": etag, "Range": f"bytes={start}-{end - 1}"}
        with self._translating_errors(listed=key):
            body = self._s3.get_object(Bucket=self.bucket, **part)["Body"]
            # `with body` would give the raw stream, without botocore's checks of length and
            # checksum.
            with contextlib.closing(body), contextlib.suppress(*left_to_us):
                yield from body.iter_chunks(2**18)

    def put(self, key: str, path: Path) -> None:
        """Upload a file in one request, so that a killed worker leaves no parts to pay for."""
        with path.open("rb") as file, self._translating_errors():
            self._s3.put_object(Bucket=self.bucket, Key=key, Body=file)

    @contextlib.contextmanager
    def _translating_errors(self, listed: str | None = None) -> Iterator[None]:
        """Turn boto3's errors into the worker's errors.

        `listed` is the key being read, if a listing has shown that it exists. Should that object
        have changed or disappeared since, the error is `Replaced`.
        """
        import urllib3
        from botocore import exceptions, parsers

        what = self.what
        try:
            yield
        except exceptions.ClientError as error:
            raise self._error_for_response(error, listed) from None
        except exceptions.NoCredentialsError:
            raise ModelError(f"There are no AWS credentials to read {what}.", _ACCESS) from None
        except exceptions.ParamValidationError:
            raise ModelError(f"{what} is not an S3 address.", "Write s3://bucket/key.") from None
        except exceptions.FlexibleChecksumError:  # Resuming would keep the wrong bytes.
            raise HostError(f"{what} arrived damaged.", "Try again.") from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            exceptions.CredentialRetrievalError,
            parsers.ResponseParserError,
            urllib3.exceptions.HTTPError,
        ) as error:
            raise Outage(f"S3 did not deliver {what}: {error}.", "Try again.") from None
        except exceptions.BotoCoreError as error:
            raise SettingsError(f"Cannot read {what}: {error}.", _CORRECT_VARIABLES) from None

    def _error_for_response(self, error: Any, listed: str | None) -> StartupError:
        status, code = _status(error), error.response.get("Error", {}).get("Code")
        refused = f"S3 refused {self.what}: {code}."
        if listed and status in (404, 412, 416):
            return Replaced(f"{listed} changed in S3 while {self.what} was read.", "Try again.")
        if status == 404:
            return Missing(f"{self.what} does not exist.", "Check the bucket and key.")
        bad_token = code in ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
        # Only a token from the environment stays invalid. boto3 renews the token of an IAM role.
        if bad_token and os.environ.get("AWS_ACCESS_KEY_ID"):
            return TokenRefused(
                refused, "Renew AWS_SESSION_TOKEN, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if code == "RequestTimeTooSkewed":
            return HostError(refused, "This host's clock is wrong; use another host.")
        if bad_token or code == "RequestTimeout" or is_transient_status(status):
            wait = backoff.retry_after(error.response["ResponseMetadata"].get("HTTPHeaders", {}))
            return Outage(f"S3 did not deliver {self.what}: {code}.", "Try again.", wait)
        return ModelError(refused, _REMEDIES.get(code, _ACCESS))


def _part_sizes(size: int, count: int, ask: Callable[[int], int]) -> tuple[int, ...]:
    """Return the sizes of the `count` parts in which an object of `size` bytes was uploaded.

    Nearly every tool makes all parts but the last equally large. If a few samples agree with that,
    the other parts are not asked for.
    """
    if count <= 1 or (first := ask(1)) >= size:  # A server that ignores the number gives the whole.
        return (size,) if count == 1 else ()
    equal = (first,) * (count - 1) + (size - first * (count - 1),)
    if all(ask(number) == equal[number - 1] for number in {2, count // 2 + 1, count}):
        return equal
    with ThreadPoolExecutor(CONNECTIONS, "download") as pool:
        return tuple(pool.map(ask, range(1, count + 1)))


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
