"""Checks of the manual and of RunPod's Hub listing.

Generated files must be current, and the links, paths and settings that they name must exist.
"""

import json
import re

import pytest

from docs import generate
from tests.harness.manual import PAGES
from tests.harness.processes import ROOT
from tests.harness.tiny_app import gateway
from tests.shipping import shipped
from worker.api import routes
from worker.api.dialects import job_input
from worker.config import table
from worker.settings import Settings


def test_generated_files_are_current():
    for path, text in generate.files().items():
        assert text == path.read_text(), "run `make generated`"


def test_the_shipped_option_tables_are_of_the_oldest_and_the_newest_supported_vllm():
    tables = [json.loads(path.read_text()) for path in (table.SHIPPED_OLDEST, table.SHIPPED)]
    releases = tuple(table.vllm_release(one["versions"]["vllm"]) for one in tables)
    assert releases == table.SUPPORTED_VLLM, "run `make new-vllm`"


def test_the_hub_form_and_the_example_env_file_are_valid_settings():
    form = json.loads(generate.HUB.read_text())["config"]["env"]
    for entry in form:  # An unknown flag is refused, so passing each name as a flag checks it.
        if entry["key"] not in ("VLLM_EXTRA_ARGS", "RUNPOD_INIT_TIMEOUT"):
            assert Settings([f"--{entry['key']}=None"], {}).warnings == ()
    defaults = {
        e["key"]: json.dumps(e["input"]["default"]) for e in form if "default" in e["input"]
    }
    assert Settings(environ=defaults).model_dump(exclude={"origins", "engine"}) == Settings(
        environ={}
    ).model_dump(exclude={"origins", "engine"})
    example = dict(re.findall(r"^(\w+)=(.*)", (ROOT / ".env.example").read_text(), re.M))
    assert Settings(environ=example).model


def test_the_hub_listing_gives_a_large_model_time_and_takes_newer_drivers():
    config = json.loads(generate.HUB.read_text())["config"]
    defaults = {entry["key"]: entry["input"].get("default") for entry in config["env"]}
    assert int(defaults["RUNPOD_INIT_TIMEOUT"]) >= config["containerDiskInGb"] * 1000 / 50  # MB/s
    assert defaults["REASONING_PARSER"] == "auto"
    tested = json.loads((ROOT / ".runpod/tests.json").read_text())["config"]
    assert {"13.2", "13.3", "13.4"} <= {*config["allowedCudaVersions"]}
    assert min(config["allowedCudaVersions"]) == shipped.cuda_that_deploy_asks_for("llm-worker")
    assert tested["allowedCudaVersions"] == config["allowedCudaVersions"]


def test_the_hubs_tests_are_jobs():
    tests = json.loads((ROOT / ".runpod/tests.json").read_text())
    settings = Settings(environ={pair["key"]: pair["value"] for pair in tests["config"]["env"]})
    assert settings.model
    for test in tests["tests"]:
        assert job_input.parse(test["input"], settings, gateway(None).served).path in routes.ALLOWED


def test_the_readme_lists_every_page_and_links_lead_to_headings():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
            titles = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{page.name} links to {name}#{anchor}"


def test_the_manual_names_what_a_platforms_defaults_break():
    cuda = shipped.cuda_that_deploy_asks_for("llm-worker")
    needed = {
        "README.md": [f"CUDA {cuda} or newer", "larger than the model"],
        "docs/from-worker-vllm.md": [f"CUDA {cuda} or newer"],
        "docs/runpod.md": ["RUNPOD_INIT_TIMEOUT", "policy.executionTimeout", f"{cuda} and every"],
        "docs/sagemaker.md": ["TransformAmiVersion", "al2-ami-sagemaker-batch-gpu-580"],
    }
    for page, facts in needed.items():
        assert [fact for fact in facts if fact not in (ROOT / page).read_text()] == []


def test_links_lead_to_files_and_every_route_is_listed():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    api = (ROOT / "docs/api.md").read_text()
    assert [path for path in routes.ALLOWED if f"`{path}`" not in api] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page):
    """Covers prose, commands and links. A path with `*` must match at least one file."""
    text = page.read_text().replace("](../", "](")
    paths = re.findall(r"(?<![\w./-])(?:worker|tests)/[\w./*-]*", text)
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("./")))] == []
