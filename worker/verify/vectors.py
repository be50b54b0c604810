"""Compare the worker's embeddings or scores with those of transformers, the reference."""

import json
from pathlib import Path
from typing import Any

from worker.errors import ModelError
from worker.storage import files
from worker.verify import probes
from worker.verify.findings import VECTOR_TOLERANCES, Criteria, Finding, recording
from worker.verify.generation import Post
from worker.verify.reference import Reference
from worker.weights import headers

_PAIR = ("What is the capital of France?", "Paris is the capital of France.")


class Pooling:
    """Compares the worker's embeddings (if `embeds`) or scores with the reference's.

    Call `ask` while the engine runs, and `compare` after it has stopped. `judge` holds the criteria
    for a pass.
    """

    def __init__(self, post: Post, reference: Reference, judge: Criteria, *, embeds: bool) -> None:
        self._post, self._reference, self._criteria, self._embeds = post, reference, judge, embeds
        self._answers: list[tuple[Finding, tuple[str, ...], list[float]]] = []
        self._findings: list[Finding] = []

    def ask(self, prompts: list[str | probes.Messages]) -> None:
        """Send the user's prompts, or the built-in probes, to the worker and keep its answers."""
        reference = self._reference
        asked = probes.from_prompts(prompts, chats=False)
        for probe in asked or probes.built_in(reference.added_tokens(), "", chats=False):
            with recording(self._findings, probe.name) as finding:
                if not isinstance(text := probe.prompt, str):
                    finding.fail("it holds messages", "this model takes texts")
                    continue
                served = self._post("/tokenize", {"prompt": text})["tokens"]
                expected = reference.tokenizer.encode(text)
                self._criteria.compare_ids(finding, served, expected, reference.tokenizer)
                self._answers.append((finding, (text,), self._values(text)))
        # A classifier with a single score is a reranker, so also try a query with a document.
        if not self._embeds and self._answers and len(self._answers[0][2]) == 1:
            body = {"text_1": _PAIR[0], "text_2": _PAIR[1], "use_activation": False}
            self._findings.append(finding := Finding("query and document"))
            self._answers.append((finding, _PAIR, [self._post("/score", body)["data"][0]["score"]]))

    def _values(self, text: str) -> Any:
        if self._embeds:
            return self._post("/v1/embeddings", {"input": text})["data"][0]["embedding"]
        return self._post("/classify", {"input": text, "use_activation": False})["data"][0]["probs"]

    def compare(self) -> list[Finding]:
        """Run the texts that `ask` sent through transformers, and return the report's rows."""
        import torch
        from torch.nn.functional import normalize

        reference, criteria = self._reference, self._criteria
        auto_class = "AutoModel" if self._embeds else "AutoModelForSequenceClassification"
        model = reference.load(auto_class)
        tolerance = VECTOR_TOLERANCES[criteria.dtype] if self._embeds else criteria.tolerance
        for finding, texts, values in self._answers:
            with torch.no_grad():
                output = model(**reference.tokenizer(*texts, return_tensors="pt").to(model.device))
                right = pooled(reference, model, output) if self._embeds else output.logits[0]
            served, right = torch.tensor(values), right.float().cpu()
            if served.shape != right.shape:
                what = f"it has {len(served)} values, not {len(right)}"
                finding.differs(what, criteria.engine_causes, criteria.accepted.numbers)
                continue
            if self._embeds:
                served, right = normalize(served, dim=0), normalize(right, dim=0)
            finding.difference = float((served - right).norm())
            if criteria.is_too_far(finding.difference, tolerance):
                at = int((served - right).abs().argmax())
                what = f"value {at + 1} is {served[at]:.4f}, not {right[at]:.4f}"
                cause = "vLLM pools, or reads the weights, differently"
                finding.differs(what, criteria.engine_causes or cause, criteria.accepted.numbers)
        return self._findings


def pooled(reference: Reference, model: Any, output: Any) -> Any:
    """Pool the hidden states as sentence-transformers' modules.json says.

    Without that file, pool as vLLM does by default: the last token of a decoder, else the
    first.
    """
    states, folder = output.last_hidden_state[0].float().cpu(), reference.modules_folder()
    first, last = states[0], states[-1]
    modes = {"cls": first, "mean": states.mean(0), "max": states.amax(0), "last": last}
    decodes = any(getattr(module, "is_causal", False) for module in model.modules())
    vector = last if decodes else first
    listed = folder / "modules.json"
    for module in json.loads(listed.read_bytes()) if listed.is_file() else ():
        kind = module["type"].rpartition(".")[2]
        config = files.read_json(folder / module["path"] / "config.json")
        if kind == "Pooling":
            flags = [key for key in config if key.startswith("pooling_mode_") and config[key]]
            mode = str(config.get("pooling_mode") or flags[0]).removeprefix("pooling_mode_")
            vector = next(modes[name] for name in modes if mode.startswith(name))
        elif kind == "Dense":
            vector = _dense(folder / module["path"], config, vector)
        elif kind not in ("Transformer", "Normalize"):
            raise ModelError(f"The reference cannot run the module {module['type']}.")
    return vector


def _dense(folder: Path, config: dict[str, Any], vector: Any) -> Any:
    """Apply the sentence-transformers Dense module in `folder` to the vector."""
    import torch
    from safetensors.torch import load_file

    if (path := folder / "model.safetensors").is_file():
        tensors = load_file(path)
    else:
        tensors = headers.load_pickle(folder / "pytorch_model.bin", str(folder), map_location="cpu")
    vector = tensors["linear.weight"].float() @ vector + tensors.get("linear.bias", 0)
    return getattr(torch.nn, config["activation_function"].rpartition(".")[2])()(vector)
