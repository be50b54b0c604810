"""Change only the named variables or options of a RunPod endpoint."""

import argparse

from worker.deploy import edits
from worker.deploy.runpod import create, resources, versions
from worker.deploy.runpod.api import Api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    create.add_arguments(parser)
    edits.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    api = Api()
    existing = resources.require(api, options.name)
    edit = edits.for_update(options, versions.variables_of(existing))
    kept = {"image": options.image or existing["image"], "diff": options.diff or options.dry_run}
    create.deploy(api, argparse.Namespace(**vars(options) | kept), edit, existing)
