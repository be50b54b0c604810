"""Bring an endpoint to a new version: show the changes, send them, try them, and undo a failure.

RunPod has no locks, and does not roll back by itself. So each step that could harm an overlapping
deployment first reads the endpoint again.
"""

import argparse
import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field

from worker import terminal
from worker.deploy import changes, command, pins, snippets, trial
from worker.deploy.command import DeployError
from worker.deploy.runpod import api_requests, resources, secret_store, versions
from worker.deploy.runpod.api import ENDPOINTS, SECRETS, VOLUMES, Api, Json, Rejected, Unanswered
from worker.deploy.runpod.invoke import Client


@dataclass(frozen=True)
class Plan:
    """The requests to send. They are built once and not changed afterwards."""

    existing: Json | None  # The endpoint to change.
    body: Json  # Creates the endpoint, or changes `existing`.
    stored: Collection[str] = ()  # The names of the secrets that the account has.
    secrets: list[Json] = field(default_factory=list)  # Those to create.
    volume: Json | None = None  # A volume to create or, if it has an `id`, to enlarge.
    usd_per_hour: float | None = None


def execute(api: Api, options: argparse.Namespace, plan: Plan) -> None:
    """Show what the plan changes, carry it out unless that is nothing, and report the result."""
    existing = plan.existing
    wanted = versions.patched(existing, plan.body) if existing else plan.body
    found = changes.between(versions.facts(existing) if existing else {}, versions.facts(wanted))
    if plan.volume:
        found.append(changes.Change("option", "volume-size", None, str(plan.volume["size"])))
    if existing and not resources.is_ours(existing):
        found.append(changes.Change("option", "managed by", None, "llm-worker"))
    changes.say_commits(wanted["env"])
    changes.show(options, found, is_new=not existing)
    rollout = _Rollout(api, options, plan, wanted)
    tries_again = rollout.is_untried and not options.skip_request
    applied = bool(found or options.force or tries_again) and not options.diff
    endpoint, tried = existing, None
    if existing and "@sha256:" not in wanted["image"] and (options.force or not found):
        terminal.say(
            "RunPod's hosts keep the image of a tag. Give new code a new tag, or a digest."
        )
    if applied:
        changes.confirm(options, found)
        with command.saying_what_is_left(f"llm-worker delete runpod {options.name}") as left:
            endpoint, tried = rollout.run(left)
    if options.json:
        about: Json = {"platform": "runpod", "name": options.name}
        about |= {"id": endpoint and endpoint["id"], "url": endpoint and f"{base_url(endpoint)}/v1"}
        about |= {"usd_per_hour": plan.usd_per_hour, "commits": pins.commits(wanted["env"])}
        changes.print_json(
            found, applied=applied, answers=dict(tried.rows if tried else ()), **about
        )
    elif applied and endpoint:
        _report(endpoint, tried)


def base_url(endpoint: Json) -> str:
    """Return the address that OpenAI's clients call, without `/v1`."""
    urls = endpoint["requestUrls"]
    return str(urls.get("base") or urls["run"].removesuffix("/run") + "/openai")


class _Rollout:
    def __init__(self, api: Api, options: argparse.Namespace, plan: Plan, wanted: Json) -> None:
        self._api, self._options, self._plan, self._name = api, options, plan, options.name
        self._wanted, self._secrets = wanted, list(plan.secrets)
        existing = plan.existing
        # An earlier deployment was interrupted, or failed, before the live version had answered.
        self.is_untried = bool(existing and secret_store.untried_mark(existing) in plan.stored)
        self._is_new_version = not existing or options.force or not resources.is_ours(existing)
        self._is_new_version |= bool(existing and _facts(existing) != _facts(wanted))

    def run(self, left: list[str]) -> tuple[Json, trial.Tried | None]:
        """Return the endpoint and its answers. What exists afterwards is appended to `left`."""
        existing, body = self._plan.existing, self._body()
        wanted = versions.patched(existing, body) if existing else body
        tries = not self._options.skip_request and (self._is_new_version or self.is_untried)
        made = {secret["name"] for secret in self._secrets}
        try:
            mark = self._mark(wanted) if tries else None
            endpoint = self._send(body, left)
            tried = self._try_or_undo(endpoint, body) if tries else None
            self._require_unchanged(endpoint, "has replaced this version")
        except DeployError as error:
            if not isinstance(error, Unanswered):  # An unanswered request may still take effect.
                with contextlib.suppress(DeployError):
                    gone = {
                        f"secret {one}" for one in secret_store.tidy(self._api, self._name, made)
                    }
                    left[:] = [what for what in left if what not in gone]
            raise
        if mark:
            self._api.delete(SECRETS, mark)
        secret_store.tidy(self._api, self._name, secret_store.used_by(existing or wanted))
        return endpoint, tried

    def _body(self) -> Json:
        """Return the plan's body with only what changes, and with the record for `rollback`."""
        body, existing = self._plan.body, self._plan.existing
        if not existing:
            return body
        if not self._is_new_version:
            return {key: body[key] for key in ("workers", "scaling") if key in body}
        previous: Json | None = versions.of(existing)
        if self.is_untried or _facts(existing) == _facts(self._wanted):
            previous = versions.previous_of(existing)
        env = versions.of(self._wanted)["env"]
        if previous:
            # The record must not keep a secret in plain text that the endpoint no longer shows.
            leaving = {name: v for name, v in previous["env"].items() if env.get(name) != v}
            secrets = api_requests.secrets(self._options, leaving)
            self._secrets += secrets.values()
            previous = previous | {"env": api_requests.referring(previous["env"], secrets)}
        return body | {"env": versions.with_previous(env, previous)}

    def _mark(self, wanted: Json) -> Json | None:
        """Mark the version as untried. Returns the mark, or None if the key may store no secret."""
        name = secret_store.untried_mark(wanted)
        with contextlib.suppress(Rejected):
            marks = [one for one in self._api.listed(SECRETS) if one["name"] == name]
            return marks[0] if marks else self._api.create(SECRETS, {"name": name, "value": "1"})
        return None

    def _send(self, body: Json, left: list[str]) -> Json:
        api, existing = self._api, self._plan.existing

        def create(path: str, body: Json, kind: str) -> Json:
            with command.creating(f"{kind} {body['name']}", left, Rejected):
                made = api.create(path, body)
            terminal.say(f"Created {kind} {body['name']}.")
            return made

        for secret in self._secrets:
            create(SECRETS, secret, "secret")
        if (volume := self._plan.volume) and "id" in volume:
            api.call("PATCH", f"{VOLUMES}/{volume['id']}", {"size": volume["size"]})
            terminal.say(f"Grew volume {volume['name']} to {volume['size']} GB.")
        elif volume:
            made = create(VOLUMES, volume, "billed volume")
            body["networkVolumes"] = [(resources.only_volume(api, volume["name"]) or made)["id"]]
        if not existing:
            made = create(ENDPOINTS, body, "endpoint")
            return self._require_unchanged(made, "has created it too, and its version stays")
        left.append(f"endpoint {self._name}")
        if not body:
            return existing
        self._require_unchanged(existing, "has changed it meanwhile, so this one was not sent")
        endpoint = api.call("PATCH", f"{ENDPOINTS}/{existing['id']}", body)
        terminal.say(f"Updated endpoint {self._name}.")
        return endpoint

    def _try_new_version(self, endpoint: Json) -> trial.Tried:
        """Raise a DeployError unless the new version answers. The previous one is still kept."""
        client = Client(self._api, endpoint)
        if self._plan.existing:
            client.wait_for_release()
        replays = not getattr(self._options, "skip_model_check", False)
        return trial.run(client.send, versions.variables_of(endpoint), replays=replays)

    def _try_or_undo(self, endpoint: Json, body: Json) -> trial.Tried:
        existing = self._plan.existing
        try:
            return self._try_new_version(endpoint)
        except KeyboardInterrupt:
            back = f"; `llm-worker rollback runpod {self._name}` goes back" if existing else ""
            terminal.say(f"The new version has not answered yet. Deploy again to try it{back}.")
            raise
        except DeployError as error:
            if not existing:
                raise
            failure = error
        undo = api_requests.undoing(body, existing)
        if self.is_untried and (answered := versions.previous_of(existing)):
            undo = (
                undo | answered | {"workers": undo.get("workers", {}) | answered.get("workers", {})}
            )
        elif not self._is_new_version:
            raise failure
        try:
            self._require_unchanged(endpoint, "has replaced this version")
            self._api.call("PATCH", f"{ENDPOINTS}/{existing['id']}", undo)
        except DeployError as error:
            raise Unanswered(f"{failure} The update was not undone. {error}") from None
        raise DeployError(f"{failure} The endpoint is back at its previous version.")

    def _require_unchanged(self, expected: Json, otherwise: str) -> Json:
        """Return the endpoint as it is now. Raises if its version is not the `expected` one."""
        if self._plan.existing:
            now = resources.find(self._api, expected["id"])
        else:
            now = resources.only_endpoint(self._api, self._name)
        if not now or versions.identity(now) != versions.identity(expected):
            raise DeployError(f"Another deployment of {self._name} {otherwise}.")
        return now


def _facts(endpoint: Json) -> changes.Facts:
    """Describe the endpoint's version alone."""
    scaling = ("min-workers", "max-workers", "idle-timeout", "target-concurrency")
    return {key: value for key, value in versions.facts(endpoint).items() if key[1] not in scaling}


def _report(endpoint: Json, tried: trial.Tried | None) -> None:
    """Print a summary of the endpoint, and client code if it has answered."""
    name, urls, workers = endpoint["name"], endpoint["requestUrls"], endpoint["workers"]
    about = [
        ("Endpoint", f"{name} ({endpoint['id']})"),
        ("URL", f"{base_url(endpoint)}/v1"),
        *([("Jobs", urls["run"])] if "run" in urls else []),
        ("Workers", f"{workers['min']} to {workers['max']}"),
        *(tried.rows if tried else ()),
    ]
    terminal.table([*about, ("Try", f"llm-worker invoke runpod {name} Hello")])
    if tried:
        model = name if f'"{name}"' in endpoint["env"].get("SERVED_MODEL_NAME", "") else ""
        code = snippets.runpod(base_url(endpoint), urls.get("runSync"), model, tried.request)
        print(f"\n{code}\n", flush=True)
