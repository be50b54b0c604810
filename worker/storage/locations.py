"""Turn the name of a model into its `Source`: a folder, an archive, S3 or the Hub."""

import contextlib
from pathlib import Path

from worker.errors import ModelError, StartupError
from worker.host import disks
from worker.settings import Settings
from worker.storage import archive, files, gguf, hub, hub_address, s3, s3_client, usage
from worker.storage.source import Source


def locate(
    settings: Settings, name: str, revision: str | None, variable: str, **hub_options: bool
) -> Source:
    """Return the `Source` that `name` refers to, with its configs, tokenizer and code on disk.

    `variable` is the setting that gave the name, for messages. `hub_options` go to
    `hub.Repository.open`.
    """
    with disks.disk_errors(Path(name)):
        return _locate(settings, name, revision, variable, hub_options)


def _locate(
    settings: Settings, name: str, revision: str | None, variable: str, hub_options: dict[str, bool]
) -> Source:
    packed, inner = archive.split(name)
    if name.startswith("s3://"):
        if inner:
            with contextlib.suppress(s3_client.Missing):  # A prefix may be named like an archive.
                return archive.inside(s3.Location(settings, packed, variable).open(), inner, name)
        return s3.Location(settings, name, variable).open()
    if (path := _local_path(settings, name)).is_dir():
        path = files.unwrapped(path.absolute())
        usage.hold(path.resolve())  # The folder may lie in a cache.
        return Source(name, variable, path, files.listing(path), address=str(path))
    if packed and (file := _local_path(settings, packed)).is_file():
        unpacked = archive.from_file(settings, packed, variable, file)
        return archive.inside(unpacked, inner, name) if inner else unpacked
    gguf.refuse_ollama_name(name, variable)
    if (holder := gguf.holder(name)) is not None:
        raise gguf.error(name, variable, _original_of_gguf(settings, holder, variable))
    if not path.exists() and (found := hub_address.read(name, revision, variable)):
        repository = hub.Repository(settings, found.repo, found.revision, variable, found.folder)
        return repository.open(**hub_options)
    problem = "is a file" if path.is_file() else "is not a folder in this container"
    remedy = "Give a Hub id (owner/name), a mounted folder, an s3:// prefix or a .tar.gz."
    if name[:1].isalnum() and name.strip("/").count("/") > 1 and ":" not in name:
        remedy += f" For a folder of a Hub repository, write hf://{name}."
    raise ModelError(f"{name} ({variable}) {problem}.", remedy)


def _local_path(settings: Settings, name: str) -> Path:
    path = Path(name).expanduser()
    # A relative path may lie in the model directory, as it may for LMI's `model_id`.
    if not path.exists() and settings.model_dir.is_dir():
        folders = files.unwrapped(settings.model_dir), settings.model_dir
        return next(filter(Path.exists, (folder / path for folder in folders)), path)
    return path


def _original_of_gguf(settings: Settings, name: str, variable: str) -> str | None:
    """Ask the Hub once which repository has the safetensors weights of the repository `name`."""
    impatient = settings.model_copy(update={"download_retry_window": 0})
    with contextlib.suppress(StartupError):
        if not _local_path(settings, name).exists() and (
            found := hub_address.read(name, None, variable)
        ):
            repository = hub.Repository(impatient, found.repo, found.revision, variable)
            source = repository.open(config_only=True)
            return found.repo if files.weights(source.folder, source.listing) else source.made_from
    return None
