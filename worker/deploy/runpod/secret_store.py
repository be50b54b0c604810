"""Keep an endpoint's secrets in RunPod's store, and remove those that no version needs.

A stored value cannot be read back. So a secret's name ends in a salt and a slow hash of the value,
by which a later `deploy` sees that the value is unchanged. The salt begins with the time of
creation, so that a secret which another `deploy` has just made is not removed as unused.

An entry in the store also flags a version that has not answered its first request yet. A variable
cannot be that flag, because removing it would replace the workers.
"""

import contextlib
import hashlib
import json
import re
import time
import uuid
from collections.abc import Collection

from worker import terminal
from worker.deploy.runpod import resources, versions
from worker.deploy.runpod.api import ENDPOINTS, SECRETS, Api, Json, Rejected
from worker.deploy.variables import Variables

_ENDING = re.compile(r".*\.(?P<salt>(?P<time>[0-9a-f]{8})[0-9a-f]{6})-(?P<hash>[0-9a-f]{16})")
# An unused secret that is younger than this may belong to a deployment that is under way.
_GRACE_SECONDS = 24 * 3600
_HASH_ROUNDS = 100_000


def new(endpoint_name: str, variable: str, value: str) -> Json:
    """Return the body that creates a secret."""
    salt = f"{int(time.time()):08x}{uuid.uuid4().hex[:6]}"
    name = resources.own_name(endpoint_name, variable[:80], f"{salt}-{_hash(value, salt)}")
    return {"name": name, "value": value}


def reference(name: str) -> str:
    return f"{{{{ RUNPOD_SECRET_{name} }}}}"


def names(api: Api) -> set[str]:
    """Return the names of the account's secrets. A key that may not list them has made none."""
    with contextlib.suppress(Rejected):
        return {secret["name"] for secret in api.listed(SECRETS)}
    return set()


def reused(env: Variables, live: Variables, stored: Collection[str]) -> Variables:
    """Replace each value that the endpoint has `stored` already with the reference to it."""

    def is_stored(variable: str) -> bool:
        found = resources.SECRET_REFERENCE.fullmatch(live.get(variable, ""))
        ending = found and found[1] in stored and _ENDING.fullmatch(found[1])
        return bool(ending and _hash(env[variable], ending["salt"]) == ending["hash"])

    return env | {
        name: live[name] for name in env if env[name] != live.get(name) and is_stored(name)
    }


def untried_mark(endpoint: Json) -> str:
    """Return the name of the secret that marks the endpoint's version as not tried yet."""
    identity = json.dumps(versions.identity(endpoint)).encode()
    return resources.own_name(endpoint["name"], "untried", hashlib.sha256(identity).hexdigest()[:8])


def used_by(endpoint: Json) -> set[str]:
    """Return the secrets that the endpoint's version and its previous version refer to."""
    previous = versions.previous_of(endpoint) if resources.is_ours(endpoint) else None
    return {*resources.secrets_of(endpoint), *resources.secrets_of(previous or {})}


def tidy(api: Api, name: str, done_with: Collection[str]) -> list[str]:
    """Delete the endpoint's unused secrets that are old, or that the caller is `done_with`.

    Returns their names. Others are left, since an overlapping deployment may be about to use them.
    """
    try:
        own = [
            one
            for one in api.listed(SECRETS)
            if one["name"].startswith(resources.own_name(name, ""))
        ]
    except Rejected:
        return []
    endpoints = api.listed(ENDPOINTS) if own else []
    used = {secret for one in endpoints for secret in (*used_by(one), untried_mark(one))}
    deleted = []
    for secret in own:
        ending = _ENDING.fullmatch(secret["name"])
        is_old = not ending or time.time() - int(ending["time"], 16) > _GRACE_SECONDS
        if secret["name"] not in used and (is_old or secret["name"] in done_with):
            api.delete(SECRETS, secret)
            deleted.append(secret["name"])
            if ".untried." not in secret["name"]:
                terminal.say(f"Deleted secret {secret['name']}.")
    return deleted


def _hash(value: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", value.encode(), salt.encode(), _HASH_ROUNDS, 8).hex()
