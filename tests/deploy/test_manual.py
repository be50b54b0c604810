"""The manual's deploy and delete commands work, and the manual lists each AWS action they use."""

import re
import shlex

import botocore.client

from tests.harness.commands import ECR_IMAGE, IMAGE_AND_ROLE, run
from tests.harness.manual import PAGES
from tests.harness.processes import ROOT

TEXT = "".join(page.read_text() for page in PAGES).replace("\\\n", "")


def test_the_manuals_commands_work_with_the_rights_that_it_lists(
    hub, runpod, sagemaker, monkeypatch
):
    monkeypatch.setenv("MODEL_NAME", "org/8b")
    monkeypatch.setenv("HF_TOKEN", "hf_loopbackToken")
    rights, call = set(), botocore.client.BaseClient._make_api_call

    def record(client, operation, parameters):
        rights.add(operation)
        return call(client, operation, parameters)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", record)
    lines = re.findall(r"^llm-worker ((?:deploy|update|status|rollback|delete) .*)", TEXT, re.M)
    assert len(lines) > 6
    for line in lines:
        line = line.replace("$IMAGE", ECR_IMAGE).replace("$ROLE_ARN", IMAGE_AND_ROLE[-1])
        words = shlex.split(re.sub(r"MODEL_NAME=\S+", "MODEL_NAME=org/8b", line), comments=True)
        assert (
            run(*words, *(["--skip-request"] * (words[0] not in ("status", "delete")))).error
            is None
        ), line
    assert run("delete", "sagemaker", "chat").error is None
    page = (ROOT / "docs/sagemaker.md").read_text()
    assert [right for right in rights if not re.search(rf"[`:]{right}`", page)] == []
