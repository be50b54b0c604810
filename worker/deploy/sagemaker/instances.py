"""Choose an endpoint's instance types, and say what they cost."""

from dataclasses import replace
from typing import NamedTuple

from worker import terminal
from worker.deploy import live_prices, overview, preflight
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import api_requests, programs
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.spec import EndpointSpec
from worker.sizing import cards, prices, ranking, rentals
from worker.sizing.prices import Prices
from worker.sizing.rentals import Option


class Choice(NamedTuple):
    types: list[str]  # By priority. Empty if none was named and none could be chosen.
    fit: Option | None  # How the model fits on the first, if that is known.


def prices_for(spec: EndpointSpec) -> Prices:
    """Return today's prices, or nothing if the dated table has to do."""
    return live_prices.of_sagemaker(spec.region) if programs.of(spec).chooses_instance else {}


def price(types: list[str], live: Prices) -> tuple[float | None, str | None]:
    """Return the dollars an hour for an instance of the first type, and the date of that price."""
    if not (types and (found := (live or prices.TABLE).get(types[0]))):
        return None, None
    return found, "live" if live else prices.DATES["sagemaker"]


def choose(
    model: preflight.CheckedModel | None,
    named: list[str],
    current: list[str],
    live: Prices,
    concurrency: int | None,
    *,
    moves: bool,
) -> Choice:
    """Choose the `named` types, else the endpoint's `current` ones, else the best with fallbacks.

    If the model does not fit on the current types, the endpoint `moves`, or this function raises.
    """
    types = named or current
    if not model or not all(kind in cards.INSTANCES for kind in types):
        return Choice(types, None)

    def sized(kind: str | None) -> list[Option]:
        wanted = {"gpu": kind, "concurrency": concurrency, "prices": live}
        return rentals.options(model.settings, platform="sagemaker", **wanted)  # type: ignore[arg-type]

    fits = [sized(kind)[0] for kind in types]
    if named:
        return Choice(types, [preflight.require_fit([one], "--instance-type") for one in fits][0])  # noqa: RUF015
    if fits and all(one.fits for one in fits):
        return Choice(types, fits[0])
    if too_small := next((one for one in fits if not one.fits), None):
        if not moves:
            raise DeployError(
                f"The model would not fit safely on {too_small.label}: {too_small.reason}. Add "
                "--instance-type; `llm-worker plan` shows the choices."
            )
        terminal.say(f"The model does not fit on {too_small.rented_as}, so it gets another type.")
    found = [one for one in sized(None) if api_requests.is_known_type(one.rented_as)]
    rentals.smallest(found)  # Raises if the model fits on no type.
    chosen = ranking.with_fallbacks(ranking.ranked(found))
    chosen = chosen if api_requests.has_instance_pools() else chosen[:1]
    return Choice([option.rented_as for option in chosen], chosen[0])


def with_choice(spec: EndpointSpec, choice: Choice, live: Prices, *, dry_run: bool) -> EndpointSpec:
    """Fill in the instance types, and tell the user about them."""
    types = choice.types or [deploy_options.DEFAULT_INSTANCE_TYPE]
    if programs.of(spec).chooses_instance:
        if not (choice.types or dry_run):
            raise DeployError(
                "Give --instance-type: without the model's files none can be chosen. If you have "
                "named no model, add `-e MODEL_NAME=owner/name`."
            )
        first = choice.fit.label if choice.fit else types[0]
        text = f"Instance: {first}; price: {overview.price(*price(types, live))}"
        terminal.say(f"{text}{preflight.room(choice.fit)}.")
        if others := [f"{one}, {overview.price(*price([one], live))}" for one in types[1:]]:
            terminal.say(f"If AWS has none free: {'; '.join(others)}.")
    return replace(spec, instance_type=",".join(types))
