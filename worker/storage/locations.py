"""Turn the name of a model into its `Source`: a folder, an archive, S3 or the Hub."""

from pathlib import Path

from worker.errors import ModelError
from worker.settings import Settings
from worker.storage import archive, files, hub, hub_address, s3, source


def locate(
    settings: Settings, name: str, revision: str | None, variable: str, **hub_options: bool
) -> source.Source:
    """Return the `Source` that `name` refers to, with its configs, tokenizer and code on disk.

    `variable` is the setting that gave the name, for messages. `hub_options` go to
    `hub.Repository.open`.
    """
    path = Path(name).expanduser()
    if name.startswith("s3://"):
        return s3.Location(settings, name, variable).open()
    # A relative path may lie in the model directory, as it may for LMI's `model_id`.
    if not path.exists() and settings.model_dir.is_dir():
        folders = files.unwrapped(settings.model_dir), settings.model_dir
        path = next(filter(Path.exists, (folder / path for folder in folders)), path)
    if path.is_dir():
        path = files.unwrapped(path.absolute())
        return source.Source(name, variable, path, files.listing(path))
    if path.is_file() and name.endswith(archive.SUFFIXES):
        return archive.from_file(settings, name, variable, path)
    if not path.exists() and (address := hub_address.parse(name, revision, variable)):
        return hub.Repository(settings, *address, variable).open(**hub_options)
    problem = "is a file" if path.is_file() else "is not a folder in this container"
    raise ModelError(
        f"{name} ({variable}) {problem}.",
        "Give a Hub id (owner/name), a mounted folder, an s3:// prefix or a .tar.gz."
        + (" vLLM does not load GGUF." if name.endswith(".gguf") else ""),
    )
