"""A model under an `s3://` prefix, or in a `.tar.gz` there."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from worker.errors import HostError, ModelError
from worker.log import logger
from worker.model import cache, files
from worker.model.sources import archive
from worker.model.sources.source import Source, download_all
from worker.settings import Settings

_PERMANENT = ("AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "403")
Objects = dict[str, list[Any]]  # Relative key to [size, ETag].


class Location:
    def __init__(self, settings: Settings, name: str, variable: str) -> None:
        self.settings = settings
        self.name = name
        self.variable = variable
        self.bucket, _, key = name.removeprefix("s3://").partition("/")
        self.is_archive = key.endswith(archive.SUFFIXES)
        self.key = key if self.is_archive or not key else key.rstrip("/") + "/"
        self.entry = f"s3/{cache.digest(self.bucket, self.key)}"

    def open(self) -> Source:
        """Objects can be replaced, so S3 is asked first, unless the copy is the image's own."""
        baked, *others = cache.places(self.settings, f"{self.entry}/objects.json")
        if baked.is_file():
            return self._source(files.read_json(baked))
        try:
            objects = self._list()
        except HostError as error:
            if not (record := next(filter(Path.is_file, others), None)):
                raise
            logger.warning("%s Using the cached copy.", error.cause)
            return self._source(files.read_json(record))
        source = self._source(objects)
        record = cache.writable_place(self.settings, f"{self.entry}/objects.json")
        cache.write_atomically(record, json.dumps(objects))
        return source

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(connect_timeout=5, retries={"max_attempts": 2}, max_pool_connections=80)
        return boto3.client("s3", config=config)

    def _list(self) -> Objects:
        with self._explained():
            if self.is_archive:
                head = self._client.head_object(Bucket=self.bucket, Key=self.key)
                return {"": [head["ContentLength"], head["ETag"]]}
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=self.key
            )
            objects = {
                item["Key"].removeprefix(self.key): [item["Size"], item["ETag"]]
                for page in pages
                for item in page.get("Contents", ())
                if not item["Key"].endswith("/")  # The console's "folders".
            }
        if not objects:
            raise ModelError(f"{self.name} ({self.variable}) is empty.", "Check the prefix.")
        for name in objects:
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise ModelError(
                    f"The key {name!r} under {self.name} lies outside its folder.", "Remove it."
                )
        return objects

    def _source(self, objects: Objects) -> Source:
        version = cache.digest(objects)
        if self.is_archive:
            with self._explained():
                return archive.unpack(
                    self.settings,
                    self.name,
                    self.variable,
                    version,
                    lambda: self._client.get_object(Bucket=self.bucket, Key=self.key)["Body"],
                )
        sizes = {name: size for name, (size, _) in objects.items()}
        entry = f"{self.entry}/{version}"

        def download(names: Sequence[str]) -> Path:
            for folder in cache.places(self.settings, entry):
                if folder.is_dir() and all((folder / name).is_file() for name in names):
                    return folder
            folder = cache.writable_place(self.settings, entry)

            def one(name: str, advance: Callable[[int], None]) -> None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                # boto3 writes under another name and renames, so a file is whole or absent.
                self._client.download_file(
                    self.bucket, self.key + name, str(folder / name), Callback=advance
                )

            with self._explained():
                download_all(self.name, folder, {name: sizes[name] for name in names}, one)
            return folder

        def read_range(name: str, start: int, length: int) -> bytes:
            part = {"Key": self.key + name, "Range": f"bytes={start}-{start + length - 1}"}
            with self._explained():
                return bytes(self._client.get_object(Bucket=self.bucket, **part)["Body"].read())

        folder = download(files.small(sizes))
        return Source(self.name, self.variable, folder, sizes, version, None, download, read_range)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from botocore import exceptions

        what = f"{self.name} ({self.variable})"
        access = "Give the role s3:ListBucket and s3:GetObject, or set AWS_ACCESS_KEY_ID."
        try:
            yield
        except exceptions.ClientError as error:
            code = error.response["Error"]["Code"]
            if code in ("NoSuchBucket", "NoSuchKey", "404"):
                raise ModelError(f"{what} does not exist.", "Check the bucket and key.") from None
            if code in _PERMANENT:
                raise ModelError(f"S3 refused {what}: {code}.", access) from None
            raise HostError(f"S3 did not deliver {what}: {code}.", "Try again.") from None
        except exceptions.NoCredentialsError:
            raise ModelError(f"There are no AWS credentials to read {what}.", access) from None
        except exceptions.ParamValidationError:
            raise ModelError(f"{what} is not an S3 address.", "Write s3://bucket/key.") from None
        except exceptions.BotoCoreError as error:
            raise HostError(f"S3 did not deliver {what}: {error}.", "Try again.") from None
