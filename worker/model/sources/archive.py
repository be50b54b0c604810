"""Unpack a `.tar.gz` of a model into the cache."""

import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from worker.errors import ModelError
from worker.host import disks
from worker.log import logger
from worker.model import cache, files
from worker.model.sources.source import Source
from worker.settings import Settings

SUFFIXES = (".tar.gz", ".tgz")


def unpack(
    settings: Settings, name: str, variable: str, version: str, stream: Callable[[], IO[bytes]]
) -> Source:
    """`version` must change whenever the archive's content does."""

    def extract(folder: Path) -> None:
        logger.info("Unpacking %s.", name)
        try:
            with stream() as file, tarfile.open(fileobj=file, mode="r|gz") as tar:
                for member in tar:
                    _extract(tar, member, folder, name)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise ModelError(
                f"{name} ({variable}) cannot be unpacked: {error}.",
                "Pack it again with `tar -czhf model.tar.gz -C FOLDER .`.",
            ) from None

    key = cache.digest(name, version)
    folder = files.unwrapped(cache.build_once(settings, f"archives/{key}", extract))
    return Source(name, variable, folder, files.listing(folder), key)


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path, name: str) -> None:
    if member.name.startswith("/"):  # The filter would drop the slash and go on.
        raise tarfile.TarError(f"{member.name!r} lies outside the archive's folder")
    disks.require_space(folder, member.size, name)
    if member.size > 2**27:
        logger.info("Unpacking %s from %s.", member.name, name)
    tar.extract(member, folder, set_attrs=False, filter="data")
