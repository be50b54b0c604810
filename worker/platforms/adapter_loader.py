"""Fetch, check and load the adapters of LORA_SOURCE, when `api.on_demand` asks for them."""

import asyncio
import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker import record
from worker.api import failures, on_demand
from worker.api.gateway import Gateway
from worker.api.on_demand import Key, OnDemand
from worker.engine import Engine
from worker.errors import HostError, ModelError, RequestError, StartupError, excerpt
from worker.host import disks
from worker.log import logger, mask
from worker.model import late_adapter
from worker.model.resolve import Model
from worker.platforms.probe_target import target_for
from worker.settings import Settings
from worker.storage import adapter_source, adapter_uploads, roots, staging
from worker.storage.adapter_source import NoSuchAdapter, Version
from worker.storage.source import Source
from worker.verify import held_to_record
from worker.vllm_glue.lora_table import LoraTable
from worker.weights import adapter, adapter_check, check_result, headers

_LOOKUPS_AT_ONCE = 16
# An unloaded adapter's files stay this long, in case a cancelled request still reaches the engine.
_LINGER_SECONDS = 1


@dataclass
class Copy:
    """A checked copy of one version."""

    version: Version
    home: Path  # The folder that holds the download, and any repaired copy of it.
    folder: Path  # What vLLM loads.
    defaults: dict[str, Any]
    lora: Any = None  # vLLM's handle, once the copy is loaded.


def attach(settings: Settings, model: Model, engine: Engine, gateway: Gateway) -> None:
    """Make the gateway serve the adapters of LORA_SOURCE."""
    room = engine.config.lora_config.max_cpu_loras - len(model.adapters)
    loader = AdapterLoader(settings, model, engine, gateway)
    gateway.served.on_demand = OnDemand(loader, room, settings)
    logger.info("Adapters come from %s; %d stay loaded.", loader.source.description, room)


class AdapterLoader:
    def __init__(self, settings: Settings, model: Model, engine: Engine, gateway: Gateway) -> None:
        self.source = adapter_source.of(settings)
        self._settings, self._model, self._engine, self._gateway = settings, model, engine, gateway
        self._table = LoraTable(engine.app.state)
        # The container's own disk comes before a network volume, which is slower and can fail.
        places = [
            *filter(None, [settings.cache_dir]),
            *disks.default_caches(settings, "llm-worker"),
        ]
        parent = disks.first_writable(places, "cache") / roots.FORMAT / "adapters"
        parent.mkdir(parents=True, exist_ok=True)
        self._folder = engine.until_stopped(staging.private_folder(parent / "on-demand"))
        self._lookups = ThreadPoolExecutor(_LOOKUPS_AT_ONCE, "adapter-lookup")
        self._downloads = ThreadPoolExecutor(on_demand.FETCHES_AT_ONCE, "adapter-download")
        self._replays = ThreadPoolExecutor(on_demand.FETCHES_AT_ONCE, "adapter-replay")
        # Checks run one at a time, because they change settings of transformers for the process.
        self._checks = ThreadPoolExecutor(1, "adapter-check")
        self._warming_up = self._checks.submit(adapter_check.warm_up, model.config)
        self._deletions: set[asyncio.Task[None]] = set()

    async def find(self, asked: str, previous: Version | None, loaded: Version | None) -> Version:
        with self._for_the_caller(asked):
            try:
                version: Version = await _run(self._lookups, self.source.find, asked, loaded)
            except NoSuchAdapter as error:
                message = f"The model or adapter {excerpt(asked)} does not exist. {error.cause}"
                raise failures.not_found(message.strip(), "model") from None
            except StartupError as error:  # The source is at fault, and not the adapter.
                raise _try_later(str(error)) from None
            adapter_uploads.require_both_files(version, previous, self._settings.lora_refresh / 2)
            if (size := sum(version.sizes.values())) > self._settings.max_adapter_bytes:
                raise ModelError(
                    f"The adapter {version.name} has {size:,} bytes, and the limit is "
                    f"{self._settings.max_adapter_bytes:,}.",
                    "Raise MAX_ADAPTER_BYTES.",
                )
        return version

    async def fetch(self, asked: str, version: Version) -> Copy:
        home = self._folder / uuid.uuid4().hex
        try:
            with self._for_the_caller(version.name, home):
                await _run(self._downloads, self._download, asked, version, home / "files")
                copy: Copy = await _run(self._checks, self._check, version, home)
        except Exception:
            await asyncio.to_thread(shutil.rmtree, home, ignore_errors=True)
            raise
        return copy

    async def load(self, copy: Copy) -> Key:
        key, name = Key(on_demand.KEY_PREFIX + copy.home.name), copy.version.name
        try:
            with self._for_the_caller(name, copy.home):
                copy.lora = await self._table.add(str(key), name, copy.folder)
                self._gateway.served.training.defaults[key] = copy.defaults
                if self._settings.record_checks != "off" and record.FILE in copy.version.files:
                    await _run(self._replays, self._replay, copy, key, asyncio.get_running_loop())
        except Exception:
            await self.unload(copy)
            raise
        logger.info("Loaded the adapter %s@%s.", name, copy.version.id)
        return key

    async def unload(self, copy: Copy) -> None:
        async def delete() -> None:
            if copy.lora:
                await asyncio.sleep(_LINGER_SECONDS)
                await self._table.remove(copy.lora)
            await asyncio.to_thread(shutil.rmtree, copy.home, ignore_errors=True)

        if copy.lora:
            self._gateway.served.training.defaults.pop(copy.lora.lora_name, None)
            await self._table.remove(copy.lora)
        self._deletions.add(task := asyncio.create_task(delete()))
        task.add_done_callback(self._deletions.discard)

    def _download(self, asked: str, version: Version, folder: Path) -> None:
        try:
            adapter_uploads.download(version, folder, lambda: self.source.find(asked))
        except StartupError as error:  # The source or the disk is at fault, and not the adapter.
            raise HostError(error.cause, error.remedy) from None
        adapter_uploads.require_whole(version, folder)

    def _check(self, version: Version, home: Path) -> Copy:
        # The check's results and any repaired copy go into `home`, and are deleted with it. Entries
        # under BAKED_DIR take no lease, of which the worker would otherwise keep one for each.
        settings = self._settings.model_copy(update={"cache_dir": home, "baked_dir": home})
        source = Source(version.name, "LORA_SOURCE", home / "files", version.sizes)
        rank = adapter.rank_of(adapter.config_of(source))
        if rank > (most := self._engine.config.lora_config.max_lora_rank):
            cause = f"The adapter {version.name} has rank {rank}, and this worker takes {most}."
            raise ModelError(cause, "Raise MAX_LORA_RANK.")
        late_adapter.check(settings, self._model, source)
        layers = self._engine.lora_layers
        if layers and (skipped := layers.skipped(headers.adapter_names(source))):
            cause = (
                f"vLLM's LoRA cannot adapt {check_result.list_a_few(skipped)} of {version.name}."
            )
            check_result.refuse(settings, cause, "Serve it as MODEL_NAME, where it is merged.")
        return Copy(version, home, source.folder, adapter.request_defaults(source.folder, settings))

    def _replay(self, copy: Copy, key: Key, loop: asyncio.AbstractEventLoop) -> None:
        """Raise `ModelError` if the adapter's answers differ from those recorded in training."""
        settings, config = self._settings, self._engine.model_config()
        target, path = target_for(self._gateway, loop, key), copy.folder / record.FILE
        with held_to_record.unreadable_as_warning(settings):
            findings = held_to_record.replayed(settings, self._model, config, target, path)
            held_to_record.enforce(settings, copy.version.name, findings)

    @contextlib.contextmanager
    def _for_the_caller(self, name: str, home: Path | None = None) -> Iterator[None]:
        """Turn the block's errors into `RequestError`, and replace the copy's path with `name`."""
        try:
            yield
        except StartupError as error:
            message = str(error).replace(f"{home}/files", name).replace(str(home), name)
            if not error.permanent:
                raise _try_later(message) from None
            logger.warning("%s", message)
            raise RequestError(mask(message), param="model") from None


async def _run(threads: ThreadPoolExecutor, work: Callable[..., Any], *arguments: object) -> Any:
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


def _try_later(message: str) -> RequestError:
    return RequestError(mask(message), on_demand.TRY_LATER, "ServiceUnavailableError", "model")
