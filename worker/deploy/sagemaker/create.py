"""Create a SageMaker endpoint for the llm-worker image, or update it."""

import argparse
import dataclasses
import json

from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import answers, command, preflight, snippets, variables
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import api_requests, existing, invoke, logs, resources, scaling
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.existing import ExistingEndpoint
from worker.deploy.sagemaker.rollout import deploy as deploy
from worker.deploy.sagemaker.rollout import wait as wait
from worker.deploy.variables import Variables
from worker.settings import Settings
from worker.sizing import cards, rentals
from worker.sizing.rentals import Option

_MEMORY_FOR_A_MERGE = 1.5  # Times the weights.
print_log = logs.say_last


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    deploy_options.add_arguments(parser)


def parse() -> argparse.Namespace:
    """The script reads no model and sends no request, and so has a default instance type."""
    parser = resources.parser(__doc__)
    deploy_options.add_arguments(parser)
    parser.set_defaults(skip_model_check=True, skip_request=True)
    return parser.parse_args()


def main() -> None:
    execute(parse())


def autoscale(options: argparse.Namespace) -> None:
    scaling.apply(deploy_options.completed(options))


def execute(options: argparse.Namespace) -> None:
    env = api_requests.environment(options)
    settings = None if options.skip_settings_check else api_requests.check_settings(env, options)
    api_requests.requests(options, env)  # Refuses bad options before anything slow.
    before = None if options.dry_run else existing.find(options)
    if before and before.has_failed:
        before = None
    if before:
        existing.keep(options, before)
    if options.adapter or (before and {*before.components} - {options.name}):
        env, settings = _with_adapter_routes(env, settings)
    seen = None
    if settings and not options.skip_model_check:
        seen = preflight.check_model(settings, options.model_data, reads_s3=not options.dry_run)
    if settings and seen:  # Add no variable that would override the model's serving.properties.
        settings = settings.model_copy(update={"origins": seen.settings.origins})
    fit = _choose_instance(options, seen, before)
    env = _with_additions(options, env, settings, fit, before)
    requests = api_requests.requests(options, env)
    if options.dry_run:
        requests["CreateModel"]["PrimaryContainer"]["Environment"] = variables.masked(env)
        print(json.dumps(requests, indent=2))
        return
    if secrets := [name for name, value in env.items() if variables.is_secret(name, value)]:
        terminal.say(
            f"Warning: SageMaker has no store for {', '.join(secrets)}; anyone who may describe "
            "the model can read it."
        )
    with command.saying_what_is_left(resources.command_line("delete", options)) as left:
        try:
            deploy(options, requests, left)
        except ClientError as error:
            if resources.error_code(error) != "ResourceLimitExceeded":
                raise
            quota = f"{options.instance_type} for endpoint usage"
            raise DeployError(f'{error} Ask for "{quota}" in Service Quotas.') from None
        client = invoke.Client(options, requests["CreateEndpointConfig"])
        asked, rows = (None, []) if options.skip_request else _prove(options, client)
    _report(options, client, asked, rows)


def _with_adapter_routes(
    env: Variables, settings: Settings | None
) -> tuple[Variables, Settings | None]:
    """They turn LoRA on, whose memory counts when the instance is chosen."""
    if settings and settings.allow_adapter_routes:
        return env, settings
    if settings and "allow_adapter_routes" in settings.origins:
        variable = settings.variable("allow_adapter_routes")
        raise DeployError(f"Remove {variable}: SageMaker loads adapters through those routes.")
    routes = {"ALLOW_ADAPTER_ROUTES": "1"}
    return routes | env, settings and Settings(environ={**settings.environ, **routes})


def _choose_instance(
    options: argparse.Namespace,
    seen: preflight.CheckedModel | None,
    before: ExistingEndpoint | None,
) -> Option | None:
    """Fill in the instance type and the time to start. Gives the model's fit, if it was seen."""
    has = before.variant.get("InstanceType") if before else None
    fit = _fit(seen, options.instance_type, has) if seen else None
    options.instance_type = options.instance_type or (fit and fit.instance_type) or has
    if not options.instance_type:
        if not (options.is_script or options.dry_run):
            raise DeployError("Give --instance-type: without the model's files none can be chosen.")
        options.instance_type = deploy_options.DEFAULT_INSTANCE_TYPE
    if not options.is_script:
        terminal.say(f"Instance: {fit.label if fit else options.instance_type}.")
    if fit and not options.startup_timeout:
        needed = preflight.start_seconds(fit.disk_bytes)
        options.startup_timeout = min(needed, deploy_options.LONGEST_START_SECONDS)
        if needed > options.startup_timeout and not options.model_data:
            terminal.say(
                "Warning: SageMaker allows an hour to start, which a slow download of this model "
                "could pass. With --model-data the download has an hour of its own."
            )
    return fit


def _fit(seen: preflight.CheckedModel, named: str | None, has: str | None) -> Option | None:
    """On the type that the user named, else on the one that the endpoint has, else the smallest."""
    if kind := named or has:
        if kind not in cards.INSTANCES:
            return None
        found = rentals.options(seen.settings, platform="sagemaker", gpu=kind)
        if named or found[0].fits:
            return preflight.require_fit(found, "--instance-type")
        terminal.say(f"The model does not fit on {has}, so the endpoint gets another type.")
    found = rentals.options(seen.settings, platform="sagemaker")
    if seen.needs_bfloat16:  # An older GPU would run it in float16, which can overflow.
        newer = [kind for kind, size in cards.INSTANCES.items() if size.card.capability >= 8]
        found = [option for option in found if option.instance_type in newer]
    fit = rentals.smallest(found)
    for kind, size in cards.INSTANCES.items():  # Larger sizes have the same GPUs and more memory.
        same_gpus = (size.card.name, size.gpus) == (fit.gpu, fit.count)
        if same_gpus and size.memory >= seen.merge_bytes * _MEMORY_FOR_A_MERGE:
            return dataclasses.replace(fit, instance_type=kind)
    return fit


def _with_additions(
    options: argparse.Namespace,
    env: Variables,
    settings: Settings | None,
    fit: Option | None,
    before: ExistingEndpoint | None,
) -> Variables:
    if not settings:
        return env
    # Without adapters /invocations serves any name, so the script has no need to add one.
    takes_adapters = settings.lora_modules or settings.allow_adapter_routes
    had = before.variables if before else None
    if takes_adapters or not options.is_script:
        env = variables.with_served_name(env, settings, options.name, had)
    if not options.is_script:
        env = variables.with_reasoning_parser(env, settings, had)
    return preflight.variables_for(fit, settings, env) if fit else env


def _prove(
    options: argparse.Namespace, client: invoke.Client
) -> tuple[answers.Answered, answers.Rows]:
    asked, rows = answers.first_request(client.send)
    for adapter in deploy_options.adapters(options):
        _, own = answers.first_request(invoke.Client(options, {}, adapter).send)
        rows.append((adapter, dict(own)["Answer"]))
    return asked, rows


def _report(
    options: argparse.Namespace,
    client: invoke.Client,
    asked: answers.Answered | None,
    rows: answers.Rows,
) -> None:
    path = "async-invocations" if client.folder else "invocations"
    least, most = deploy_options.limits(options) or (None, None)
    scale = f", from {least} to {most}" if most else ""
    about = [
        ("Endpoint", f"{options.name} is in service"),
        ("URL", f"{client.runtime.meta.endpoint_url}/endpoints/{options.name}/{path}"),
        ("Instances", f"{options.instance_type}{scale}"),
    ]
    component = client.target.get("InferenceComponentName") if options.is_script else None
    hint = resources.command_line("invoke", options) + " Hello"
    terminal.table(
        [*about, *rows, ("Try", f"{hint} --component {component}" if component else hint)]
    )
    if asked:
        region = client.runtime.meta.region_name
        print(f"\n{snippets.sagemaker(region, client.target, client.folder, asked)}\n", flush=True)
