"""Create a SageMaker endpoint for the llm-worker image, or update it."""

import argparse
import json
from dataclasses import replace

from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import answers, command, preflight, snippets, variables
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import (
    api_requests,
    existing,
    invoke,
    logs,
    programs,
    resources,
    scaling,
)
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.existing import ExistingEndpoint
from worker.deploy.sagemaker.rollout import deploy as deploy
from worker.deploy.sagemaker.rollout import wait as wait
from worker.deploy.sagemaker.spec import EndpointSpec
from worker.settings import Settings
from worker.sizing import cards, rentals
from worker.sizing.rentals import Option

# Merging an adapter needs this multiple of the weights' size in host memory.
_MEMORY_FOR_A_MERGE = 1.5
# sagemaker/deploy.py star-imports this module, and has always offered `print_log`, `deploy`, `wait`
# and `autoscale`.
print_log = logs.say_last


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    deploy_options.add_arguments(parser)


def parse() -> argparse.Namespace:
    """Parse the command line of sagemaker/deploy.py."""
    parser = resources.parser(__doc__)
    deploy_options.add_arguments(parser)
    parser.set_defaults(**programs.DEPLOY_SCRIPT_DEFAULTS)
    return parser.parse_args()


def main() -> None:
    execute(parse())


def autoscale(options: argparse.Namespace) -> None:
    scaling.apply(deploy_options.to_spec(options))


def execute(options: argparse.Namespace) -> None:
    spec = _describe(options)
    requests = api_requests.build(spec)
    if options.dry_run:
        model = requests["CreateModel"]
        container = model["PrimaryContainer"] | {"Environment": variables.masked(spec.variables)}
        masked = requests | {"CreateModel": model | {"PrimaryContainer": container}}
        print(json.dumps(masked, indent=2))
        return
    if secrets := [name for name, v in spec.variables.items() if variables.is_secret(name, v)]:
        terminal.say(
            f"Warning: SageMaker has no store for {', '.join(secrets)}; anyone who may describe "
            "the model can read it."
        )
    with command.saying_what_is_left(resources.command_line("delete", spec)) as left:
        try:
            deploy(spec, requests, left)
        except ClientError as error:
            if resources.error_code(error) != "ResourceLimitExceeded":
                raise
            quota = f"{spec.instance_type} for endpoint usage"
            raise DeployError(f'{error} Ask for "{quota}" in Service Quotas.') from None
        client = invoke.Client(spec, requests["CreateEndpointConfig"])
        answered, rows = (None, []) if options.skip_request else _smoke_test(spec, client)
    _report(spec, client, answered, rows)


def _describe(options: argparse.Namespace) -> EndpointSpec:
    """Build the spec from the command line, and complete it from the endpoint and the model."""
    env = api_requests.environment(options)
    settings = None if options.skip_settings_check else api_requests.check_settings(env, options)
    spec = replace(deploy_options.to_spec(options), variables=env)
    api_requests.check(spec)  # Refuse bad options before the slow calls to AWS and the Hub.
    before = None if options.dry_run else existing.find(spec)
    if before and before.has_failed:  # The rollout replaces a failed endpoint with a new one.
        before = None
    if before:
        spec = existing.inherit(spec, before)
    if spec.adapter or (before and {*before.components} - {spec.name}):
        spec, settings = _with_adapter_routes(spec, settings)
    current_type = before.variant.get("InstanceType") if before else None
    fit = None
    if settings and not options.skip_model_check:
        model = preflight.check_model(settings, spec.model_data, reads_s3=not options.dry_run)
        if model:
            fit = _fit(model, spec.instance_type, current_type)
            # Count the model's serving.properties as given, so that no added variable overrides it.
            settings = settings.model_copy(update={"origins": model.settings.origins})
    spec = _with_instance(spec, fit, current_type, options.dry_run)
    return _with_added_variables(spec, settings, fit, before) if settings else spec


def _with_adapter_routes(
    spec: EndpointSpec, settings: Settings | None
) -> tuple[EndpointSpec, Settings | None]:
    """Turn on the routes through which SageMaker loads adapters.

    This step comes before the choice of the instance: the routes turn LoRA on, which needs memory.
    """
    if settings and settings.allow_adapter_routes:
        return spec, settings
    if settings and "allow_adapter_routes" in settings.origins:
        variable = settings.variable("allow_adapter_routes")
        raise DeployError(f"Remove {variable}: SageMaker loads adapters through those routes.")
    routes = {"ALLOW_ADAPTER_ROUTES": "1"}
    settings = settings and Settings(environ={**settings.environ, **routes})
    return replace(spec, variables=routes | spec.variables), settings


def _fit(model: preflight.CheckedModel, named: str | None, current: str | None) -> Option | None:
    """Choose an instance type for the model, and return how the model fits on that type.

    The type that the user `named` comes first, then the endpoint's `current` type if the model fits
    there, then the smallest type that fits. Returns None for a type whose GPUs we do not know.
    """
    if kind := named or current:
        if kind not in cards.INSTANCES:
            return None
        found = rentals.options(model.settings, platform="sagemaker", gpu=kind)
        if named or found[0].fits:
            return preflight.require_fit(found, "--instance-type")
        terminal.say(f"The model does not fit on {current}, so the endpoint gets another type.")
    found = rentals.options(model.settings, platform="sagemaker")
    if model.needs_bfloat16:  # An older GPU would run the model in float16, which can overflow.
        newer = [kind for kind, size in cards.INSTANCES.items() if size.card.capability >= 8]
        found = [option for option in found if option.instance_type in newer]
    fit = rentals.smallest(found)
    # Of the sizes with these GPUs, take the first that has enough host memory for a merge.
    for kind, size in cards.INSTANCES.items():
        same_gpus = (size.card.name, size.gpus) == (fit.gpu, fit.count)
        if same_gpus and size.memory >= model.merge_bytes * _MEMORY_FOR_A_MERGE:
            return replace(fit, instance_type=kind)
    return fit


def _with_instance(
    spec: EndpointSpec, fit: Option | None, current_type: str | None, dry_run: bool
) -> EndpointSpec:
    """Fill in the instance type and the startup timeout, unless the user gave them."""
    chosen = spec.instance_type or (fit.instance_type if fit else current_type)
    spec = replace(spec, instance_type=chosen or deploy_options.DEFAULT_INSTANCE_TYPE)
    if programs.of(spec).chooses_instance:
        if not (chosen or dry_run):
            raise DeployError("Give --instance-type: without the model's files none can be chosen.")
        terminal.say(f"Instance: {fit.label if fit else spec.instance_type}.")
    if not fit or spec.startup_timeout:
        return spec
    needed = preflight.start_seconds(fit.disk_bytes)
    if needed > deploy_options.LONGEST_START_SECONDS and not spec.model_data:
        terminal.say(
            "Warning: SageMaker allows an hour to start, which a slow download of this model "
            "could pass. With --model-data the download has an hour of its own."
        )
    return replace(spec, startup_timeout=min(needed, deploy_options.LONGEST_START_SECONDS))


def _with_added_variables(
    spec: EndpointSpec, settings: Settings, fit: Option | None, before: ExistingEndpoint | None
) -> EndpointSpec:
    """Add the variables that clients and the chosen instance need and that the user left out."""
    env, previous = spec.variables, before.variables if before else None
    adds_defaults = programs.of(spec).adds_client_defaults
    # /invocations checks the model name only when adapters are on, so then the name is needed.
    if adds_defaults or settings.lora_modules or settings.allow_adapter_routes:
        env = variables.with_served_name(env, settings, spec.name, previous)
    if adds_defaults:
        env = variables.with_reasoning_parser(env, settings, previous)
    return replace(spec, variables=preflight.variables_for(fit, settings, env) if fit else env)


def _smoke_test(spec: EndpointSpec, client: invoke.Client) -> tuple[answers.Answered, answers.Rows]:
    """Send one request to the model and one to each adapter. The rows show their answers."""
    answered, rows = answers.first_request(client.send)
    for adapter in deploy_options.adapters(spec):
        _, adapter_rows = answers.first_request(invoke.Client(spec, {}, adapter).send)
        rows.append((adapter, dict(adapter_rows)["Answer"]))
    return answered, rows


def _report(
    spec: EndpointSpec, client: invoke.Client, answered: answers.Answered | None, rows: answers.Rows
) -> None:
    """Print a summary of the endpoint, and client code if a test request was answered."""
    path = "async-invocations" if client.folder else "invocations"
    least, most = deploy_options.limits(spec) or (None, None)
    scale = f", from {least} to {most}" if most else ""
    about = [
        ("Endpoint", f"{spec.name} is in service"),
        ("URL", f"{client.runtime.meta.endpoint_url}/endpoints/{spec.name}/{path}"),
        ("Instances", f"{spec.instance_type}{scale}"),
    ]
    hint = resources.command_line("invoke", spec) + " Hello"
    if "InferenceComponentName" in client.target and not programs.of(spec).detects_endpoint_kind:
        hint += f" --component {spec.name}"
    terminal.table([*about, *rows, ("Try", hint)])
    if answered:
        region = client.runtime.meta.region_name
        code = snippets.sagemaker(region, client.target, client.folder, answered)
        print(f"\n{code}\n", flush=True)
