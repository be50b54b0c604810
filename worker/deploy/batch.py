"""`invoke --batch`: send a file of requests, and write the answers in OpenAI's batch format.

Each answer is appended to the output as it arrives, so the same command resumes a run that was
cut off. An answer's `id` is a hash of its request, which shows whether the request has changed.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from worker import backoff, terminal
from worker.deploy import answers, request_file, threads
from worker.deploy.answers import Body, NoAnswer, Refused
from worker.deploy.client import Call, Client
from worker.deploy.command import DeployError
from worker.deploy.request_file import Request
from worker.errors import excerpt

_PASSING_STATUSES = (None, 408, 429, 430, 500, 502, 503, 504, 524)  # 430 and 524 are RunPod's.
_FIRST_PAUSE_SECONDS = 1.0
_MOST_FAILURES_IN_A_ROW = 10  # After so many requests have run out of retries, the run stops.


class _Answer(NamedTuple):
    line: Body  # For the output file.
    may_pass: bool = False  # Whether the request failed in a way that a later retry can mend.


def run(client: Client, options: argparse.Namespace) -> None:
    source: Path = options.batch
    output: Path = options.output or source.with_name(f"{source.stem}.answers.jsonl")
    requests = request_file.read(source, options.route)
    ids = {request.custom_id: _id(request, options) for request in requests}
    try:
        with _locked(output, source):
            lines = _finished(output, ids)
            pending = [request for request in requests if request.custom_id not in lines]
            if skipped := len(requests) - len(pending):
                terminal.say(f"{output} has {skipped} of {len(requests)} answers already.")
            _replace(output, list(lines.values()))
            failures = _send_all(client, pending, ids, options, output, lines)
            in_order = [lines.pop(custom_id) for custom_id in ids]
            _replace(output, [*in_order, *lines.values()])
    except OSError as error:
        raise DeployError(f"Cannot write {output}: {error.strerror}.") from None
    terminal.say(f"{len(requests) - len(failures)} of {len(requests)} answers are in {output}.")
    if failures:
        first = failures[0]
        raise DeployError(
            f"{len(failures)} failed, and the same command sends only those again. The first was "
            f"{excerpt(first['custom_id'])}: {first['error']['message']}"
        )


def _send_all(
    client: Client,
    pending: list[Request],
    ids: dict[str, str],
    options: argparse.Namespace,
    output: Path,
    lines: dict[str, str],
) -> list[Body]:
    """Send the requests, and add each answer to `output` and `lines`. Returns those that failed."""
    if not pending:
        return []
    has_text = any(isinstance(request.body, str) for request in pending)
    as_request = answers.text_requests(client.send, options) if has_text else None
    failures, in_a_row, writing = [], 0, threading.Lock()

    def work(request: Request, stopped: threading.Event) -> _Answer:
        route: str | None
        if isinstance(request.body, str):
            assert as_request
            route, body = as_request(request.body)
        else:
            route, body = request.route, answers.with_model(request.body, options.model)
        try:
            answer = _answer(client, route, body, options.retries, stopped)
        except DeployError as error:
            raise DeployError(f"{options.batch}, line {request.line}: {error}") from None
        line = {"id": ids[request.custom_id], "custom_id": request.custom_id} | answer.line
        with writing:
            if not file.closed:
                lines[request.custom_id] = json.dumps(line)
                print(lines[request.custom_id], file=file, flush=True)
        return answer._replace(line=line)

    file = output.open("a", encoding="utf-8", newline="\n")
    try:
        # The first request goes alone, so that the wait for a worker is shown.
        first = work(pending[0], threading.Event())
        rest = threads.results(client, work, pending[1:], options.concurrency)
        with (
            terminal.progress("Answered", len(pending), "lines") as advance,
            contextlib.closing(rest),
        ):
            for answer in itertools.chain([first], rest):
                advance(1)
                failures += [answer.line] if answer.line["error"] else []
                in_a_row = in_a_row + 1 if answer.may_pass else 0
                if in_a_row >= _MOST_FAILURES_IN_A_ROW:
                    message = answer.line["error"]["message"]
                    raise DeployError(f"Stopped after {in_a_row} failures in a row: {message}")
    except (KeyboardInterrupt, DeployError):
        terminal.say(f"The answers so far are in {output}. The same command goes on from there.")
        raise
    finally:
        with writing:
            file.close()
    return failures


def _answer(
    client: Client, route: str | None, body: Body, retries: int, stopped: threading.Event
) -> _Answer:
    """Send one request, and again after a failure that may pass."""
    pauses = itertools.islice(backoff.pauses(_FIRST_PAUSE_SECONDS, longest=60), retries)
    while True:
        call = Call()
        try:
            content = client.json(route, body, call)
        except (Refused, NoAnswer) as error:
            status = error.status if isinstance(error, Refused) else None
            may_pass, pause = status in _PASSING_STATUSES, next(pauses, None)
            if may_pass and pause is not None and not stopped.wait(pause):
                continue
            problem = {"code": str(status or "no_answer"), "message": str(error)}
            response = {"status_code": status, "request_id": call.id, "body": {"error": problem}}
            return _Answer({"response": response if status else None, "error": problem}, may_pass)
        response = {"status_code": 200, "request_id": call.id, "body": content}
        return _Answer({"response": response, "error": None})


def _id(request: Request, options: argparse.Namespace) -> str:
    """Return a hash of everything that decides the request's answer."""
    for_text = [options.max_tokens, options.system] if isinstance(request.body, str) else []
    model = [options.model, vars(options).get("adapter"), vars(options).get("component")]
    facts = json.dumps([request[1:], model, for_text], sort_keys=True)
    return f"batch_req_v1_{hashlib.sha256(facts.encode()).hexdigest()[:24]}"


def _finished(output: Path, ids: dict[str, str]) -> dict[str, str]:
    """Return the lines of an earlier run's output that need no retry, by their `custom_id`."""
    remedy = "Give another --output, or remove that file."
    *whole, last = request_file.read_text(output).split("\n") if output.exists() else [""]
    lines = {}
    for number, text in enumerate([*whole, last], 1):
        try:
            line = json.loads(text)
            custom_id, id, failed = str(line["custom_id"]), line["id"], line["error"]
        except (ValueError, KeyError, TypeError):
            # A run that was killed can leave the start of a line at the file's end.
            is_torn = number > len(whole) and '{"id": "batch_req_'.startswith(text[:18])
            if is_torn or not text.strip():
                continue
            raise DeployError(f"Line {number} of {output} is not an answer. {remedy}") from None
        if failed and custom_id in ids:
            continue
        if ids.get(custom_id, id) != id:
            raise DeployError(
                f"{output} has an answer to {excerpt(custom_id)}, but for another request or "
                f"model. {remedy}"
            )
        lines[custom_id] = text
    return lines


def _replace(output: Path, lines: list[str]) -> None:
    """Rewrite the output in one step, so that a kill leaves the old file or the new one."""
    real = output.resolve()
    draft = real.with_name(f"{real.name}.partial")
    with draft.open("w", encoding="utf-8", newline="\n") as file:
        if real.exists():
            draft.chmod(real.stat().st_mode)
        file.writelines(f"{line}\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(real)


@contextlib.contextmanager
def _locked(output: Path, source: Path) -> Iterator[None]:
    """Keep a second run from sending the same requests into the same file."""
    if output.exists() and (not output.is_file() or output.samefile(source)):
        raise DeployError(f"--output {output}: give a file, and another one than the requests'.")
    lock = Path(f"{output}.lock")
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise DeployError(f"Another run is writing {output}.") from None
    try:
        with held:
            yield
    finally:
        lock.unlink(missing_ok=True)
