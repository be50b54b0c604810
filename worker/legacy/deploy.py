"""The step of `deploy sagemaker` that changed its options in place in release 17182f6."""

import argparse

from worker.deploy.sagemaker.existing import ExistingEndpoint, inherit
from worker.deploy.sagemaker.options import to_spec


def keep(options: argparse.Namespace, present: ExistingEndpoint) -> None:
    """Write into `options` what `existing.inherit` takes over from the endpoint `present`."""
    given = to_spec(options)
    inherited = vars(inherit(given, present))
    vars(options).update({k: v for k, v in inherited.items() if v != getattr(given, k)})
