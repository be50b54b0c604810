"""Create a SageMaker endpoint for the llm-worker image, or update it."""

import argparse
import json
from dataclasses import replace

from worker import terminal
from worker.deploy import changes, command, edits, pins, preflight, snippets, trial, variables
from worker.deploy.command import DeployError
from worker.deploy.edits import Edit
from worker.deploy.sagemaker import (
    access,
    api_requests,
    difference,
    existing,
    instances,
    invoke,
    logs,
    programs,
    resources,
    scaling,
    versions,
)
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.difference import Plan
from worker.deploy.sagemaker.existing import ExistingEndpoint
from worker.deploy.sagemaker.rollout import Rollout
from worker.deploy.sagemaker.rollout import deploy as deploy
from worker.deploy.sagemaker.rollout import wait as wait
from worker.deploy.sagemaker.spec import EndpointSpec
from worker.settings import Settings
from worker.sizing.prices import Prices
from worker.sizing.rentals import Option

# sagemaker/deploy.py star-imports this module, and has always offered `print_log`, `deploy`, `wait`
# and `autoscale`.
print_log = logs.say_last


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    deploy_options.add_arguments(parser)
    text = "only print the IAM policies that this endpoint needs"
    parser.add_argument("--iam-policies", action="store_true", help=text)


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
    options = deploy_options.completed(options)
    given = api_requests.environment(options)
    spec = replace(deploy_options.to_spec(options), variables=given)
    api_requests.check(spec)  # Refuse bad options before the slow calls to AWS and the Hub.
    if getattr(options, "iam_policies", False):
        print(json.dumps(access.policies(existing.with_account_options(spec, None)), indent=2))
        return
    before = None if options.dry_run else existing.find(spec)
    change(options, edits.for_deploy(options, given, before.variables if before else None), before)


def change(options: argparse.Namespace, edit: Edit, before: ExistingEndpoint | None) -> None:
    """Create the endpoint, or change `before`. For a dry run, only print the requests."""
    # The rollout replaces a failed endpoint with a new one, which only an update makes like it.
    kept = before if before and (edit.is_update or not before.has_failed) else None
    spec = replace(deploy_options.to_spec(options), variables=edit.variables)
    api_requests.check(spec)
    prices = instances.prices_for(spec)
    spec = _describe(options, existing.with_account_options(spec, before), edit, kept, prices)
    if options.dry_run:
        _print_requests(spec, prices)
        return
    if kept and not edit.is_update:
        _say_kept_adapters(spec, kept)
    force = options.force or not programs.of(spec).keeps_versions
    force = force or bool(before and options.take_over and not _is_ours(spec, before))
    carry_out(
        options, difference.plan(spec, before, force=force, sets_count=edit.is_update), prices
    )


def carry_out(options: argparse.Namespace, plan: Plan, prices: Prices) -> None:
    """Show what the plan changes, carry it out unless that is nothing, and report the result."""
    spec, before = plan.spec, plan.before
    is_script = not programs.of(spec).keeps_versions
    changes.say_commits(spec.variables)
    if options.diff or not is_script:
        changes.show(options, plan.changes, is_new=not before)
    unfinished = bool(before and versions.recorded(before.tags, versions.PENDING))
    applied = bool(plan.changes or plan.is_new_version or unfinished) and not options.diff
    tried = None
    if applied:
        if not is_script:
            changes.confirm(options, plan.changes)
        plan, tried = _roll_out(options, plan)
    elif not plan.changes and "@sha256:" not in spec.image:
        terminal.say("If you have pushed a new image under the same tag, add --force.")
    config = plan.requests.get("CreateEndpointConfig") or (before.config if before else {})
    if options.json:
        about = {"platform": "sagemaker", "name": spec.name, "url": access.openai_url(spec, config)}
        changes.print_json(
            plan.changes,
            applied=applied,
            usd_per_hour=instances.price(plan.spec.instance_types, prices)[0],
            commits=pins.commits(spec.variables),
            answers=dict(tried.rows if tried else ()),
            **about,
        )
    elif applied:
        _report(plan.spec, config, tried)


def _roll_out(options: argparse.Namespace, plan: Plan) -> tuple[Plan, trial.Tried | None]:
    """Run the rollout. For a new endpoint, drop any automatic instance type that has no quota."""
    spec = plan.spec
    secrets = [name for name, value in spec.variables.items() if variables.is_secret(name, value)]
    if secrets and "CreateModel" in plan.requests:
        terminal.say(
            f"Warning: SageMaker has no store for {', '.join(secrets)}; anyone who may describe "
            "the model can read it."
        )
    with command.saying_what_is_left(resources.command_line("delete", spec)) as left:
        while True:
            try:
                rollout = Rollout(
                    plan, left, replays=not getattr(options, "skip_model_check", False)
                )
                return plan, rollout.run(tries=not options.skip_request)
            except (DeployError, *resources.ERRORS) as error:
                if "ResourceLimitExceeded" not in str(error):
                    raise
                types = plan.spec.instance_types
                lacking = [kind for kind in types if kind in str(error)] or types
                others = [kind for kind in types if kind not in lacking]
                if plan.before or options.instance_type or not others:
                    quota = f"{lacking[0]} for endpoint usage"
                    raise DeployError(f'{error} Ask for "{quota}" in Service Quotas.') from None
                terminal.say(f"The account has no quota for {lacking[0]}, so it is left out.")
                plan = difference.plan(replace(spec, instance_type=",".join(others)), None)


def _say_kept_adapters(spec: EndpointSpec, before: ExistingEndpoint) -> None:
    if others := sorted(before.adapters.keys() - deploy_options.adapters(spec)):
        names = ", ".join(name.removeprefix(f"{spec.name}-") for name in others)
        command_line = f"{resources.command_line('delete', spec)} --adapter NAME"
        terminal.say(f"These adapters stay: {names}. To remove one: {command_line}")


def _is_ours(spec: EndpointSpec, before: ExistingEndpoint) -> bool:
    sagemaker = resources.client("sagemaker", spec)
    return resources.is_our_endpoint(sagemaker, before.endpoint, before.config)


def _describe(
    options: argparse.Namespace,
    spec: EndpointSpec,
    edit: Edit,
    before: ExistingEndpoint | None,
    prices: Prices,
) -> EndpointSpec:
    """Complete the spec from the endpoint and the model."""
    checks = not options.skip_settings_check
    settings = api_requests.check_settings(spec.variables, options) if checks else None
    if programs.of(spec).keeps_versions:
        live = _with_model_data(spec, before) if before else None
        edits.require_model(options, spec.variables, live)
    if before:
        spec = existing.inherit(spec, before)
    if spec.adapter or (before and {*before.components} - {spec.name}):
        spec, settings = _with_adapter_routes(spec, settings)
    model = None
    if settings:
        edit = edit.with_variables(spec.variables)
        model, pinned = preflight.check_and_pin(
            options,
            settings,
            edit,
            spec.model_data,
            reads_s3=not options.dry_run,
            longest=api_requests.LONGEST_VALUE,
        )
        spec = replace(spec, variables=pinned)
    if settings and model:
        # Count the model's serving.properties as given, so that no added variable overrides it.
        settings = settings.model_copy(update={"origins": model.settings.origins})
    current = resources.instance_types(before.variant) if before else []
    choice = instances.choose(
        model, spec.instance_types, current, prices, options.concurrency, moves=not edit.is_update
    )
    spec = instances.with_choice(spec, choice, prices, dry_run=options.dry_run)
    spec = _with_startup_timeout(spec, edit, choice.fit, before)
    return _with_added_variables(spec, settings, edit, choice.fit, before) if settings else spec


def _with_model_data(spec: EndpointSpec, before: ExistingEndpoint) -> variables.Variables:
    """Return the endpoint's variables, with its model data as the model if they name none."""
    model_data = versions.live_spec(spec, before).model_data
    return ({"MODEL_NAME": model_data} if model_data else {}) | (before.variables or {})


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


def _with_startup_timeout(
    spec: EndpointSpec, edit: Edit, fit: Option | None, before: ExistingEndpoint | None
) -> EndpointSpec:
    """Fill in the startup timeout, unless the user gave it. An `update` never lowers it."""
    if spec.startup_timeout:
        return spec
    present = before and before.startup_timeout
    if not (fit and edit.touches("model", "model_data")):
        return replace(spec, startup_timeout=present or preflight.LEAST_START_SECONDS)
    needed = max(preflight.start_seconds(fit.disk_bytes), (edit.is_update and present) or 0)
    if needed > deploy_options.LONGEST_START_SECONDS and not spec.model_data:
        terminal.say(
            "Warning: SageMaker allows an hour to start, which a slow download of this model "
            "could pass. With --model-data the download has an hour of its own."
        )
    return replace(spec, startup_timeout=min(needed, deploy_options.LONGEST_START_SECONDS))


def _with_added_variables(
    spec: EndpointSpec,
    settings: Settings,
    edit: Edit,
    fit: Option | None,
    before: ExistingEndpoint | None,
) -> EndpointSpec:
    """Add the variables that clients and the chosen instance need and that the user left out."""
    env, previous = spec.variables, before.variables if before else None
    adds_defaults = programs.of(spec).adds_client_defaults
    # /invocations checks the model name only if there is a choice, so then the name is needed.
    has_choice = settings.lora_modules or settings.takes_adapters_later or settings.extra_models
    needs_name = adds_defaults or has_choice
    if needs_name and edit.touches("model", "served_model_name"):
        env = variables.with_served_name(env, settings, spec.name, previous)
    if adds_defaults and not edit.is_update:
        env = variables.with_reasoning_parser(env, settings, previous)
    if fit and edit.moves:
        env = preflight.variables_for(fit, settings, env)
    return replace(spec, variables=env)


def _print_requests(spec: EndpointSpec, prices: Prices) -> None:
    requests = api_requests.build(spec)
    requests["CreateModel"]["PrimaryContainer"]["Environment"] = variables.masked(spec.variables)
    changes.say_commits(spec.variables)
    price = {"usd_per_hour": instances.price(spec.instance_types, prices)[0]}
    print(json.dumps(requests | price, indent=2))


def _report(spec: EndpointSpec, config: resources.Json, tried: trial.Tried | None) -> None:
    """Print a summary of the endpoint, and client code if it has answered."""
    client = invoke.Client(spec, config)
    path = "async-invocations" if client.folder else "invocations"
    least, most = deploy_options.limits(spec) or (None, None)
    scale = f", from {least} to {most}" if most else ""
    about = [
        ("Endpoint", f"{spec.name} is in service"),
        ("URL", f"{client.runtime.meta.endpoint_url}/endpoints/{spec.name}/{path}"),
        ("Instances", f"{' or '.join(spec.instance_types)}{scale}"),
    ]
    if (url := access.openai_url(spec, config)) and not spec.is_script:
        key_command = f"{resources.command_line('status', spec)} --api-key"
        about += [("OpenAI URL", url), ("Its key", key_command)]
    hint = resources.command_line("invoke", spec) + " Hello"
    if "InferenceComponentName" in client.target and not programs.of(spec).detects_endpoint_kind:
        hint += f" --component {spec.name}"
    # A table would break the long URLs over lines, so that they could not be copied.
    print(terminal.columns([*about, *(tried.rows if tried else ()), ("Try", hint)]), flush=True)
    if tried:
        region = client.runtime.meta.region_name
        code = snippets.sagemaker(region, client.target, client.folder, tried.request)
        print(f"\n{code}\n", flush=True)
