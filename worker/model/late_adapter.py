"""Check an adapter that arrives while the worker runs, as a start checks those in LORA_MODULES."""

from worker.model import adapter_files
from worker.model.resolve import Model
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source
from worker.weights import adapter
from worker.weights.tensor_checks import TensorChecker


def check(settings: Settings, model: Model, source: Source) -> None:
    """Raise `ModelError` unless vLLM's LoRA can serve the adapter on `model`.

    If the adapter needs a repair, `source` is pointed at the repaired copy.
    """
    adapter.config_of(source)
    base = Source(model.name, "MODEL_NAME", model.folder, files.listing(model.folder))
    TensorChecker(settings, base, list(model.weights)).check_adapter(source, alone=False)
    source.fetch(files.adapter_weights(source.listing))
    adapter.require_plain(source, model.tokenizer, settings)
    adapter_files.warn_of_further_weights(source)
    adapter.warn_of_own_template(source, model.tokenizer)
    adapter_files.warn_if_shared(source, base, model.config, model.tokenizer)
