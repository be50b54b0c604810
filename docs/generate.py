"""Write the files that are derived from others.

The configuration page and RunPod's Hub form follow from Settings. Every mention of the newest
supported vLLM follows from the Dockerfile.
"""

import collections
import json
import re
import textwrap
import typing
from pathlib import Path

from worker.config import aliases, table
from worker.deploy import endpoint_file
from worker.settings import Settings, variable_fields

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/configuration.md"
HUB = ROOT / ".runpod/hub.json"
SCHEMA = ROOT / "docs/endpoint.schema.json"
MARK = "<!-- `make generated` writes the rest of this page. -->\n"

_HUB_SETTINGS = """model revision hf_token trust_remote_code served_model_name tokenizer
    chat_template base_model lora_modules max_concurrency default_max_tokens stream_format
    raw_openai_output""".split()
_HUB_ENGINE_OPTIONS = {
    "MAX_MODEL_LEN": "The longest context in tokens. Unset: the longest that fits.",
    "TENSOR_PARALLEL_SIZE": "GPUs to split the model over. Unset: all that its heads allow.",
    "GPU_MEMORY_UTILIZATION": "The share of GPU memory that vLLM takes, such as 0.92.",
    "QUANTIZATION": "Unset: as the checkpoint says.",
    "ENFORCE_EAGER": "Skip compilation: a faster start, slower tokens.",
    "TOOL_CALL_PARSER": "The tool call format, such as hermes. Unset: chosen from the model.",
    "REASONING_PARSER": "Keeps thinking apart from the answer. `auto` chooses from the model.",
    "VLLM_EXTRA_ARGS": "Further arguments of `vllm serve`.",
}
_HUB_PLATFORM_VARIABLES = {
    "RUNPOD_INIT_TIMEOUT": "Seconds that RunPod gives a worker to download and load the model.",
}
_HUB_DEFAULTS = {"REASONING_PARSER": "auto", "RUNPOD_INIT_TIMEOUT": "3600"}


def page():
    """Return the configuration page: its text up to `MARK`, then the generated sections."""
    settings = Settings(environ={})
    rows = []
    for name, field in variable_fields().items():
        default = "" if field.default in (None, "", ()) else f"`{field.default}`"
        choices = typing.get_args(field.annotation) if _is_choice(field) else ()
        listed = f" One of {_names(choices)}." if choices else ""
        rows.append(f"| `{settings.variable(name)}` | {default} | {field.description}{listed} |")
    renamed = collections.defaultdict(list)
    lmi = {f"OPTION_{name}": target for name, target in aliases.LMI_OPTIONS.items()}
    for name, target in (aliases.RENAMED | lmi).items():
        setting, dot, key = target.partition(".")
        if name != settings.variable(setting):
            renamed[settings.variable(setting) + dot + key].append(name)
    by_reason = collections.defaultdict(list)
    for name, reason in aliases.NO_EFFECT.items():
        by_reason[reason].append(name)
    hidden = {*variable_fields(), *aliases.UNSUPPORTED, *map(str.lower, aliases.NO_EFFECT)}
    newest, oldest = (
        json.loads(path.read_text()) for path in (table.SHIPPED, table.SHIPPED_OLDEST)
    )
    options = [name.upper() for name in newest["options"] if name not in hidden]
    removed = [name.upper() for name in oldest["options"] if name not in newest["options"]]
    unprefixed = [name for name in options if name not in aliases.NOT_READ_BARE]
    sections = [
        "## The worker's settings",
        "\n".join(["| Variable | Default | Meaning |", "|---|---|---|", *rows]),
        "## Other names",
        _table("Setting", "Also read as", renamed),
        _wrapped(
            f"These are converted to the settings that they stand for: {_names(aliases.CONVERTED)}."
        ),
        "## Names without an effect",
        "Each of these gets one warning at start-up.",
        _table("Reason or replacement", "Names", by_reason, code=False),
        "## vLLM's options",
        _wrapped(
            f"These are the options of vLLM {newest['versions']['vllm']}, which the image has. "
            "Each means the same as the `vllm serve` flag of that name. The following are refused, "
            "because the worker does not run vLLM's own launcher: "
            f"{_names(map(str.upper, aliases.UNSUPPORTED))}."
        ),
        _wrapped(
            "Platforms set the following names themselves, so these options are read only from "
            "`VLLM_EXTRA_ARGS`, a config file, or a variable with the prefix `SM_VLLM_`: "
            f"{_names(sorted({*options} - {*unprefixed}))}."
        ),
        _wrapped(f"All other options are plain variables: {_names(unprefixed)}."),
        _wrapped(
            "Older supported releases also have these. With a vLLM that has removed them, they get "
            f"a warning and have no effect: {_names(removed)}."
        ),
    ]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n\n".join(sections) + "\n"


def hub():
    """Return RunPod's Hub listing, with its form of variables generated from Settings.

    The console sets every variable that has a default in the form, which would override the
    worker's own choice. Most fields therefore have no default.
    """
    settings, fields = Settings(environ={}), variable_fields()
    texts = {settings.variable(name): fields[name].description for name in _HUB_SETTINGS}
    entries = []
    for key, text in (texts | _HUB_ENGINE_OPTIONS | _HUB_PLATFORM_VARIABLES).items():
        field, option = fields.get(key.lower()), table.load().options.get(key.lower())
        entry = {"name": key, "type": "string", "description": text.replace("`", "")}
        if (field and field.annotation is bool) or (option and option.kind == "boolean"):
            entry["type"] = "boolean"
        if field and field.annotation is bool:
            entry["default"] = field.default  # A switch cannot be left empty.
        if key in _HUB_DEFAULTS:
            entry["default"] = _HUB_DEFAULTS[key]
        if field and _is_choice(field):
            entry["options"] = [{"label": c, "value": c} for c in typing.get_args(field.annotation)]
        if key == "MODEL_NAME":
            entry |= {
                "type": "huggingface",
                "description": "A model or a PEFT adapter.",
                "required": True,
            }
        elif key not in ("HF_TOKEN", "TRUST_REMOTE_CODE", "MAX_MODEL_LEN"):
            entry["advanced"] = True
        entries.append({"key": key, "input": entry})
    content = json.loads(HUB.read_text())
    content["config"]["env"] = entries
    return json.dumps(content, indent=2) + "\n"


def with_the_images_vllm():
    """Return the text of each file that names the newest supported vLLM, by its path."""
    version = re.search(r"^ARG VLLM_VERSION=(\d+)\.(\d+)", (ROOT / "Dockerfile").read_text(), re.M)
    major, minor = map(int, version.groups())
    # In each pattern, the group is the text before the version.
    mentions = {
        "worker/config/table.py": (r"(SUPPORTED_VLLM = .*, \()\d+, \d+", f"{major}, {minor}"),
        "pyproject.toml": (r'("vllm>=[\d.]+,<)[\d.]+', f"{major}.{minor + 1}"),
        "README.md": (r"(vLLM [\d.]+ to )\d+\.\d+", f"{major}.{minor}"),
    }
    texts = {}
    for name, (pattern, new) in mentions.items():
        texts[ROOT / name], count = re.subn(pattern, rf"\g<1>{new}", (ROOT / name).read_text())
        assert count, f"{name} no longer names the supported releases of vLLM."
    return texts


def files():
    """Return the text of every generated file, by its path."""
    schema = json.dumps(endpoint_file.schema(), indent=1) + "\n"
    return {PAGE: page(), HUB: hub(), SCHEMA: schema, **with_the_images_vllm()}


def _is_choice(field):
    return typing.get_origin(field.annotation) is typing.Literal


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _wrapped(text):
    return textwrap.fill(text, 100)


def _table(left, right, groups, code=True):
    rows = [f"| {f'`{key}`' if code else key} | {_names(names)} |" for key, names in groups.items()]
    return "\n".join([f"| {left} | {right} |", "|---|---|", *rows])


if __name__ == "__main__":
    for path, text in files().items():
        if text != path.read_text():  # A newer pyproject.toml would make `make` install again.
            path.write_text(text)
