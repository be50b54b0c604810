"""Come between a command and its platform: fail, delay or kill a call, or interleave commands.

The calls are caught in the clients, so that moto's services count as well as the stand-ins.
"""

import argparse
import contextlib
import importlib
import io
import threading

import botocore.client
import requests
from botocore.exceptions import BotoCoreError, ClientError, ReadTimeoutError

from worker.deploy.command import DeployError

# "late" takes effect two calls after it has timed out. A killed command makes no further call.
FAULTS = ("refused", "failed", "lost", "late", "killed before", "killed after", "interrupted")


class Killed(BaseException):
    pass


class Calls:
    """Hands each call to `self.through(name, send, error)`, which returns what `send()` does.

    `error(status)` gives the platform's refusal with that status, or its timeout for None.
    """

    def __init__(self, monkeypatch):
        self.pass_all()
        to_aws, to_runpod = botocore.client.BaseClient._make_api_call, requests.Session.request

        def aws(client, operation, given):
            def error(status):
                answer = {
                    "Error": {"Code": "Fault"},
                    "ResponseMetadata": {"HTTPStatusCode": status},
                }
                raise (
                    ClientError(answer, operation) if status else ReadTimeoutError(endpoint_url="")
                )

            # The stand-in makes calls of its own, on its threads.
            if threading.current_thread().name.startswith("asyncio"):
                return to_aws(client, operation, given)
            return self.through(operation, lambda: to_aws(client, operation, given), error)

        def runpod(session, method, url, **options):
            def error(status):
                if not status:
                    raise requests.ReadTimeout
                response = requests.Response()
                response.status_code, response.raw = status, io.BytesIO(b"fault")
                return response

            name = f"{method} {url.split('/', 3)[3]}"
            return self.through(name, lambda: to_runpod(session, method, url, **options), error)

        monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", aws)
        monkeypatch.setattr(requests.Session, "request", runpod)

    def pass_all(self):
        self.through = lambda name, send, error: send()

    @contextlib.contextmanager
    def with_fault(self, number=None, fault=None):
        """Have the call with this number meet the fault. Yields the list of the calls' names."""
        names, late = [], []

        def arrive():
            with contextlib.suppress(ClientError):
                late and late.pop()()

        def through(name, send, error):
            names.append(name)
            since = -1 if number is None else len(names) - 1 - number
            if since > 0 and fault.startswith("killed"):
                raise Killed
            if since == 2:
                arrive()
            if since:
                return send()
            if fault in ("lost", "killed after"):
                send()
            if fault.startswith("killed"):
                raise Killed
            if fault == "interrupted":
                raise KeyboardInterrupt
            late.extend([send] * (fault == "late"))
            return error({"refused": 403, "failed": 500}.get(fault))

        self.through = through
        with contextlib.suppress(Killed):
            yield names
        self.pass_all()
        arrive()

    def overlap(self, rng, *command_lines):
        """Run `deploy` with each command line. One runs at a time, and `rng` says when they swap.

        Returns each one's error, or None.
        """
        turn, errors = threading.Condition(), {}
        order, chance = list(range(len(command_lines))), rng.choice([0.05, 0.15, 0.5])

        def through(name, send, error):
            me = order[0]
            if rng.random() < chance:
                order.reverse()
                turn.notify_all()
                turn.wait_for(lambda: order[0] == me)
            return send()

        def deploy(me, platform, *arguments):
            create = importlib.import_module(f"worker.deploy.{platform}.create")
            parser = argparse.ArgumentParser()
            create.add_arguments(parser)
            with turn:
                turn.wait_for(lambda: order[0] == me)
                try:
                    errors[me] = create.execute(parser.parse_args(arguments))
                except (DeployError, ClientError, BotoCoreError) as error:
                    errors[me] = error
                finally:
                    order.remove(me)
                    turn.notify_all()

        self.through = through
        threads = [
            threading.Thread(target=deploy, args=(n, *c)) for n, c in enumerate(command_lines)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        self.pass_all()
        return [errors[number] for number in range(len(threads))]
