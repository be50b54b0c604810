"""The folders in which the worker's own cache may lie."""

from pathlib import Path

from worker.host import disks
from worker.settings import Settings

FORMAT = "v1"


def lasting_roots(settings: Settings) -> list[Path]:
    """Return the cache folders that should outlive the container.

    These are CACHE_DIR, if it is set, and a folder on the network volume, if one is mounted.
    """
    roots = [settings.cache_dir] if settings.cache_dir else []
    return roots + ([settings.base_path / "llm-worker"] if settings.base_path.is_dir() else [])


def cache_roots(settings: Settings) -> list[Path]:
    """Return the cache folders to try, best first."""
    return [*lasting_roots(settings), *disks.default_caches(settings, "llm-worker")]
