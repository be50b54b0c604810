"""Recognize the names that Ollama and llama.cpp give to GGUF files, and say what to use instead."""

import re

from worker.errors import ModelError

_FILE = re.compile(r"(?i)(?P<repo>.*?)((/(blob|resolve)/.+)|/?[^/]*)\.gguf(\?.*)?")
_TAGGED = re.compile(r"(?P<repo>(\w+://)?([\w.-]+/){1,2}[\w.-]+):(?P<tag>[\w.-]+)")
_OLLAMA = re.compile(
    r"""(?x) (?P<host> ollama:// | (https?://)?(registry\.)?ollama\.(com|ai)/(library/)? )?
    (?P<model>[\w.-]+) (:(?P<tag>[\w.-]+))?"""
)
_QUANTIZATION = re.compile(r"(?i)(ud-)?([it]?q\d|b?f16|f32|mxfp4).*|latest")
# The repositories behind well-known models of Ollama's library, and their sizes in billions of
# parameters. The first size stands for a name without one.
_LIBRARY = {
    "llama3": ("meta-llama/Meta-Llama-3-{}B-Instruct", "8 70"),
    "llama3.1": ("meta-llama/Llama-3.1-{}B-Instruct", "8 70 405"),
    "llama3.2": ("meta-llama/Llama-3.2-{}B-Instruct", "3 1"),
    "llama3.3": ("meta-llama/Llama-3.3-{}B-Instruct", "70"),
    "qwen2.5": ("Qwen/Qwen2.5-{}B-Instruct", "7 0.5 1.5 3 14 32 72"),
    "qwen2.5-coder": ("Qwen/Qwen2.5-Coder-{}B-Instruct", "7 0.5 1.5 3 14 32"),
    "qwen3": ("Qwen/Qwen3-{}B", "8 0.6 1.7 14 32"),
    "gemma2": ("google/gemma-2-{}b-it", "9 2 27"),
    "gemma3": ("google/gemma-3-{}b-it", "4 1 12 27"),
    "mistral": ("mistralai/Mistral-{}B-Instruct-v0.3", "7"),
    "phi4": ("microsoft/phi-4", "14"),
    "gpt-oss": ("openai/gpt-oss-{}b", "20 120"),
}


def holder(name: str) -> str | None:
    """Return the part of `name` that names a repository or folder, if the rest selects a GGUF file.

    That is the case in `owner/name:Q4_K_M` and in `owner/name/model.gguf`.
    """
    found = _FILE.fullmatch(name) or _TAGGED.fullmatch(name)
    return found["repo"] if found else None


def refuse_ollama_name(name: str, variable: str) -> None:
    """Raise if `name` is a model of Ollama's library, such as `llama3.1:8b`."""
    found = _OLLAMA.fullmatch(name.lower())
    if not found or not (found["host"] or found["tag"] or found["model"] in _LIBRARY):
        return
    template, sizes = _LIBRARY.get(found["model"], ("", "-"))
    tag = found["tag"] if found["tag"] not in (None, "latest") else f"{sizes.split()[0]}b"
    size = re.fullmatch(r"([\d.]+)b(-instruct|-it)?(-(q\d|fp16|qat).*)?", tag)
    if size and size[1] in sizes.split():
        raise error(name, variable, template.format(size[1]))
    search = f"https://huggingface.co/models?search={found['model']}"
    raise error(name, variable, None, f"Look for it at {search}")


def error(name: str, variable: str, original: str | None, hint: str = "") -> ModelError:
    """Return the error for GGUF weights. `original` is the repository to name instead, if known."""
    tagged = _TAGGED.fullmatch(name)
    if tagged and not _QUANTIZATION.fullmatch(tagged["tag"]):
        hint = f"For a branch, tag or commit, write {tagged['repo']}@{tagged['tag']}."
    repository = original or "the Hub repository that it was converted from"
    return ModelError(
        f"{name} ({variable}) stands for GGUF, which is not served, because vLLM does not load it.",
        f"Name {repository} instead, which has the safetensors weights, or an AWQ, GPTQ or FP8 "
        f"version of it. {hint}".strip(),
    )
