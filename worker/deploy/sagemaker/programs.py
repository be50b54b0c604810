"""How the scripts in `sagemaker/` differ from `llm-worker ... sagemaker`.

Both run the same code, but the scripts keep the behaviour that they were first released with.
"""

from typing import NamedTuple

from worker.deploy.sagemaker.spec import Options


class Program(NamedTuple):
    command: str  # What the user types, for hints in messages.
    # Refuse to update or delete an endpoint that llm-worker did not create.
    checks_owner: bool = True
    # Print the instance type that was chosen for the model. If no type fits the model, fail instead
    # of using a default type.
    chooses_instance: bool = True
    # Add REASONING_PARSER=auto, and always serve the model under the endpoint's name as well.
    adds_client_defaults: bool = True
    # `invoke` reads the endpoint's config to learn whether it is asynchronous or has components.
    detects_endpoint_kind: bool = True
    # Send only what differs from the endpoint, and keep the previous version for `rollback`.
    keeps_versions: bool = True


CLI = Program("llm-worker {verb} sagemaker")
SCRIPTS = Program(
    "python sagemaker/{verb}.py",
    checks_owner=False,
    chooses_instance=False,
    adds_client_defaults=False,
    detects_endpoint_kind=False,
    keeps_versions=False,
)
# deploy.py reads no model and sends no test request, and invoke.py prints the answer as JSON.
DEPLOY_SCRIPT_DEFAULTS = {"skip_model_check": True, "skip_request": True}
INVOKE_SCRIPT_DEFAULTS = {"is_script": True, "json": True}


def of(options: Options) -> Program:
    """Return the program that the user ran."""
    return SCRIPTS if options.is_script else CLI
