"""Measure an endpoint's speed and cost under a bounded load."""

import argparse
import contextlib
import functools
import itertools
import json
import random
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from worker import terminal
from worker.deploy import answers, request_file, threads
from worker.deploy.answers import Body, NoAnswer, Refused
from worker.deploy.client import MOST_CONNECTIONS, Call, Client, Rent
from worker.deploy.command import DeployError, whole_number

_Request = tuple[str | None, Body]
# Common words, of which tokenizers make one token each.
_WORDS = """the of and to in is that for it as with was on be by at this have from or one had not
but what all were when we there can an your which their said if do will each about how up out them
then she many some so these would other into has more her two like him see time could no make than
first been its who now people my made over did down only way find use may water""".split()
_PERCENTILES = (50, 90, 99)
_LATENCIES = {
    "time_to_first_token_ms": "To the first token",
    "time_per_output_token_ms": "Each further token",
    "latency_ms": "Whole request",
}


@dataclass
class _Sample:
    seconds: float = 0
    first_token_seconds: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cold: bool = False
    error: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def count(flag: str, default: int | None, text: str, most: int | None = None) -> None:
        text += "; default: %(default)s" if default else ""
        add(flag, type=whole_number(1, most), default=default, metavar="N", help=text)

    add = parser.add_argument
    count("--concurrency", 8, "requests at once", MOST_CONNECTIONS)
    count("--requests", None, "requests in all; default: 8 times the concurrency")
    count("--max-seconds", 300, "begin no request after this time")
    text = "your own messages or requests, one on each line; default: random words"
    add("--prompts", type=Path, metavar="FILE", help=text)
    count("--input-tokens", 200, "about the length of a prompt of random words", 10**7)
    count("--max-tokens", 128, "of each answer")
    add("--model", metavar="NAME", help="an adapter or a served name; default: the model")
    text = "what all running workers cost together; default: from the platform"
    add("--usd-per-hour", type=_dollars, metavar="USD", help=text)
    add("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(system=None)


def run(client: Client, options: argparse.Namespace) -> None:
    given = request_file.read(options.prompts) if options.prompts else None
    count = options.requests or 8 * options.concurrency
    concurrency = min(options.concurrency, count)
    _say_cost(client.rent(), options, count, concurrency)

    # One short request wakes the endpoint, and shows which route the model has for text.
    began, first_call = time.perf_counter(), Call()
    as_request = None
    if not given or any(isinstance(one.body, str) for one in given):
        as_request = answers.text_requests(functools.partial(client.send, call=first_call), options)

    def requests() -> Iterator[_Request]:
        for one in itertools.cycle(given) if given else itertools.repeat(None):
            if one and not isinstance(one.body, str):
                yield one.route, answers.with_model(one.body, options.model)
                continue
            assert as_request
            words = one.body if one else " ".join(random.choices(_WORDS, k=options.input_tokens))
            route, body = as_request(str(words))
            # Random words have no natural answer, so each gets one of the same length.
            yield route, body | ({"ignore_eos": True} if not one and "max_tokens" in body else {})

    if not as_request:
        client.json("/v1/models", None, first_call)
    first_answer = time.perf_counter() - began

    samples: list[_Sample] = []
    began = time.perf_counter()
    deadline = began + options.max_seconds
    load = itertools.takewhile(
        lambda _: time.perf_counter() < deadline, itertools.islice(requests(), count)
    )

    def work(request: _Request, _: threading.Event) -> _Sample:
        return _measure(client, *request, options.max_tokens)

    with (
        terminal.progress("Answered", count, "requests") as advance,
        contextlib.closing(threads.results(client, work, load, concurrency)) as results,
    ):
        for sample in results:
            samples.append(sample)
            advance(1)
    seconds = time.perf_counter() - began
    if len(samples) < count:
        terminal.say(f"Stopped after {len(samples)} of {count} requests (--max-seconds).")

    rent = None if options.usd_per_hour else client.rent()
    report = {"concurrency": concurrency} | _report(samples, seconds)
    report |= _cost(report, options.usd_per_hour or (rent and rent.usd_per_hour))
    report["first_answer_seconds"] = round(first_answer, 3)
    if first_call.cold:
        report["cold_start_seconds"].insert(0, report["first_answer_seconds"])
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if errors := [sample.error for sample in samples if sample.error]:
        raise DeployError(f"{len(errors)} of {len(samples)} failed. The first: {errors[0]}")


def _dollars(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (dollars := float(text.removeprefix("$"))) < 10**6:
            return dollars
    raise argparse.ArgumentTypeError("give dollars, such as 0.69")


def _say_cost(rent: Rent | None, options: argparse.Namespace, count: int, concurrency: int) -> None:
    seconds = options.max_seconds
    terminal.say(f"Sending {count} requests, {concurrency} at once, for up to {seconds} s.")
    if not (most := options.usd_per_hour or (rent and rent.most_usd_per_hour)):
        terminal.say("The endpoint's price is not known; --usd-per-hour gives it.")
        return
    dollars = most * (seconds + (rent.idle_seconds if rent else 0)) / 3600
    terminal.say(
        f"With all its workers the endpoint costs ${most:.2f} an hour, so this may cost up to "
        f"${dollars:.2f}, plus the workers' starts and the last answers."
    )


def _measure(client: Client, route: str | None, body: Body, max_tokens: int) -> _Sample:
    """Send one request, as a stream if the route and the endpoint have streams, and time it."""
    generates = route in (answers.CHAT, answers.COMPLETIONS)
    if generates and "max_completion_tokens" not in body:
        body = {"max_tokens": max_tokens} | body
    if streams := generates and client.can_stream:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
    sample, call, usage = _Sample(), Call(), None
    began = time.perf_counter()
    try:
        for event in (
            answers.events(client.send(route, body, call))
            if streams
            else [client.json(route, body, call)]
        ):
            sample.seconds = time.perf_counter() - began
            if not isinstance(event, dict):
                continue
            answers.text_of(event)  # Raises for an error event.
            if streams and event.get("choices") and sample.first_token_seconds is None:
                sample.first_token_seconds = sample.seconds
            usage = event.get("usage") or usage
    except (Refused, NoAnswer) as error:
        sample.error = str(error)
    if generates and not (usage or sample.error):
        sample.error = "The answer ended without its count of tokens."
    sample.input_tokens = (usage or {}).get("prompt_tokens") or 0
    sample.output_tokens = (usage or {}).get("completion_tokens") or 0
    sample.cold = call.cold
    return sample


def _report(samples: list[_Sample], seconds: float) -> Body:
    """Sum up the load. Requests that waited for a worker's start are left out of the latencies."""
    good = [sample for sample in samples if not sample.error]
    warm = [sample for sample in good if not sample.cold]
    firsts = [(one, one.first_token_seconds) for one in warm if one.first_token_seconds is not None]
    input_tokens = sum(sample.input_tokens for sample in good)
    output_tokens = sum(sample.output_tokens for sample in good)
    each_token = [
        (one.seconds - first) / (one.output_tokens - 1)
        for one, first in firsts
        if one.output_tokens > 1
    ]
    return {
        "requests": len(samples),
        "failed": len(samples) - len(good),
        "seconds": round(seconds, 3),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "requests_per_second": round(len(good) / seconds, 3),
        # A model that writes no tokens, such as one for embeddings, is measured by those it reads.
        "tokens_per_second": round((output_tokens or input_tokens) / seconds, 2),
        "time_to_first_token_ms": _percentiles([first for _, first in firsts]),
        "time_per_output_token_ms": _percentiles(each_token),
        "latency_ms": _percentiles([sample.seconds for sample in warm]),
        "cold_start_seconds": sorted(round(one.seconds, 3) for one in good if one.cold),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    """Return percentiles in milliseconds, interpolated as by numpy and `vllm bench serve`."""
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds if seconds[1:] else seconds * 2, n=100, method="inclusive")
    return {f"p{percent}": round(cuts[percent - 1] * 1000, 2) for percent in _PERCENTILES}


def _cost(report: Body, usd_per_hour: float | None) -> Body:
    speed = report["tokens_per_second"]
    per_million = round(usd_per_hour / (speed * 3600) * 1e6, 4) if usd_per_hour and speed else None
    return {"usd_per_hour": usd_per_hour, "usd_per_million_tokens": per_million}


def _print(report: Body) -> None:
    kind = "output" if report["output_tokens"] else "input"
    cost, cold = "Unknown without --usd-per-hour", report["cold_start_seconds"]
    if per_million := report["usd_per_million_tokens"]:
        cost = (
            f"${per_million:,.3f} a million {kind} tokens, at ${report['usd_per_hour']:.2f} an hour"
        )
    answered = report["requests"] - report["failed"]
    terminal.table(
        [
            ("Answered", f"{answered} of {report['requests']} in {report['seconds']:.1f} s"),
            ("Tokens", f"{report['input_tokens']:,} in, {report['output_tokens']:,} out"),
            ("Speed", f"{report['tokens_per_second']:,.1f} {kind} tokens a second"),
            ("Cost", cost),
            ("First answer", f"After {report['first_answer_seconds']:.1f} s, before the load"),
            (
                "Cold starts",
                f"{len(cold)}, of up to {max(cold):.1f} s" if cold else "None",
            ),
        ]
    )
    if rows := [
        (title, *(f"{value:,.1f}" for value in report[key].values()))
        for key, title in _LATENCIES.items()
        if report[key]
    ]:
        print()
        terminal.table(rows, ("Milliseconds", *(f"p{percent}" for percent in _PERCENTILES)))
