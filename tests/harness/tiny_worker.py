"""The real worker around a scripted engine, for tests of what surrounds the engine.

Its completions are " token" `max_tokens` times, one every TOKEN_SECONDS. With `echo` they are the
prompt and then " 1", " 2" and so on. Other routes answer with the request's path and body.
"""

import asyncio
import json
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

from tests.harness.processes import ROOT, Process
from tests.harness.tiny_app import FIELDS, USAGE, TinyApp, event

COMMAND = [sys.executable, "-m", "tests.harness.tiny_worker"]


def tiny_worker(env, *arguments, **options):
    path = ":".join(map(str, filter(None, [env.get("PYTHONPATH"), ROOT])))
    env = {"MODEL_NAME": "tiny", "MAX_CONCURRENCY": 8} | env | {"PYTHONPATH": path}
    return Process([*COMMAND, *arguments], env, **options)


class _Completions(TinyApp):
    async def _answer(self, send):
        path, body = self.requests[-1]
        if not path.endswith("/completions"):
            self.whole = {"path": path, "body": body}
            return await super()._answer(send)
        count, pause = body["max_tokens"], float(os.environ.get("TOKEN_SECONDS", 0.02))
        print(f"Generating {count} tokens", file=sys.stderr, flush=True)
        kind = b"text/event-stream" if body.get("stream") else b"application/json"
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]}
        )

        def text(number):
            if not body.get("echo"):
                return " token"
            return f"{body['prompt'] if number == 1 else ''} {number}"

        for number in range(1, count + 1):
            await asyncio.sleep(pause)
            if body.get("stream"):
                part = event(
                    text(number), number, finish_reason="length" if number == count else None
                )
                await send({"type": "http.response.body", "body": part, "more_body": True})
        answer = "".join(map(text, range(1, count + 1)))
        whole = json.dumps({"choices": [{"text": answer}], "usage": USAGE}).encode()
        last = b"data: [DONE]\n\n" if body.get("stream") else whole
        await send({"type": "http.response.body", "body": last})


def _boot(settings, meanwhile):
    from worker.model.resolve import Model
    from worker.startup import steps
    from worker.vllm_glue.parsers.selection import Parsers

    meanwhile()
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    engine = SimpleNamespace(
        app=lambda *call: _Completions()(*call),
        tasks=("generate",),
        parsers=Parsers(),
        alive=True,
        grammars=None,
        chat_template=lambda: None,
        max_model_len=8192,
        max_sequences=8,
        kv_cache_tokens=None,
        request_fields=lambda: FIELDS,
        wait_for_failure=lambda _: asyncio.Event().wait(),
        extend_chat_defaults=lambda _: None,
        pace_streams=lambda _: None,
        model_config=lambda: None,
        stop=lambda: None,
    )
    model = Model("tiny", Path(), Path(), {}, {}, None, None)
    return steps.Booted(model, None, engine, loop, steps.Phases(), lambda: None)


if __name__ == "__main__":
    from worker import cli
    from worker.startup import steps

    steps.boot = _boot
    cli.main()
