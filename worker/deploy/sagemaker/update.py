"""Change only the named variables or options of a SageMaker endpoint."""

import argparse

from worker.deploy import edits
from worker.deploy.sagemaker import api_requests, create, existing, versions
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker import resources as resources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    deploy_options.add_arguments(parser)
    edits.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    before = existing.require(options)
    live = versions.live_spec(options, before)
    edit = edits.for_update(options, live.variables)
    edit = edit.with_variables(api_requests.without_empty(edit.variables))
    keys = ("image", "role", "model_data", "network_isolation")
    kept = {key: getattr(options, key) or getattr(live, key) for key in keys}
    kept["diff"] = options.diff or options.dry_run
    if options.model_data == deploy_options.NONE:
        kept["model_data"] = None
    create.change(argparse.Namespace(**vars(options) | kept | {"dry_run": False}), edit, before)
