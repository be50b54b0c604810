"""`llm-worker prepare`: download, merge and fill vLLM's model registry ahead of time."""

import argparse
import functools
import json
from collections.abc import Callable
from typing import NoReturn

from worker import extra_models
from worker.config import layers
from worker.host import process
from worker.log import logger
from worker.settings import Settings
from worker.startup import extras
from worker.startup.steps import boot
from worker.storage import cache

# The settings that decide which files a start needs. They are stored with a baked model.
_BAKED = """model revision tokenizer tokenizer_revision base_model base_model_revision merge_adapter
    trust_remote_code lora_modules extra_models dtype quantization load_format""".split()


def run(load_settings: Callable[[], Settings], options: argparse.Namespace) -> NoReturn:
    prepare(load_settings(), bake=options.bake)
    process.leave(0)


def prepare(settings: Settings, *, bake: bool) -> None:
    """Download the model, merge its adapter if needed, and fill vLLM's caches.

    Files that are in the cache already are checked against their hashes, and replaced if damaged.
    With `bake`, the results go in BAKED_DIR, together with the settings that name the model.
    """
    if settings.hash_checks != "off":
        settings = settings.model_copy(update={"hash_checks": "all"})
    if bake:
        baked = settings.baked_dir
        baked.mkdir(parents=True, exist_ok=True)
        settings = settings.model_copy(update={"cache_dir": baked, "download_dir": baked / "hub"})
    waiting = extra_models.of(settings)

    def prepare_extras(step: str, _: object) -> None:
        if step == "imports":  # Their processes then share the imports.
            list(extras.in_turn(waiting, functools.partial(prepare, bake=False)))
            waiting.clear()

    started = boot(settings, purpose="prepare", after_step=prepare_extras)
    started.keep_caches()
    if bake:
        _bake(settings)
    logger.info("Prepared %s in %s.", started.model.name, started.model.folder)


def _bake(settings: Settings) -> None:
    values = {}
    for name in _BAKED:
        if name in settings.origins:
            values[name.upper()] = getattr(settings, name, settings.engine.get(name))
    content = json.dumps({"format": layers.BAKED_FORMAT, "settings": values}, default=vars)
    cache.write_atomically(settings.baked_dir / layers.BAKED_FILE, content)
