"""Run in the clients' environment: each snippet of a JSON list, and its last two statements apart.

Prints, for each snippet, what those two printed or raised.
"""

import ast
import contextlib
import io
import json
import os
import sys
import traceback
from pathlib import Path


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        os.write(2, f"A client tried to reach {arguments[0]}.\n".encode())
        os._exit(1)


def keep_litellm_on_loopback():
    """It builds SageMaker's URL and one of the Hub's itself, and no variable changes them."""
    import litellm

    litellm.utils._get_max_position_embeddings = lambda model_name: None
    original = litellm.completion

    def completion(*arguments, **options):
        if not arguments:  # Only the SageMaker snippet has positional ones.
            return original(**options)
        route = "invocations-response-stream" if options.get("stream") else "invocations"
        url = f"{os.environ['AWS_ENDPOINT_URL']}/endpoints/chat/{route}"
        return original(*arguments, **options, sagemaker_base_url=url)

    litellm.completion = completion


def run(statements, names):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(compile(ast.Module(statements, []), "snippet", "exec"), names)
        except Exception as error:
            return {"raised": "".join(traceback.format_exception(error, limit=-3))}
    return {"printed": printed.getvalue().removesuffix("\n")}


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    keep_litellm_on_loopback()
    results = []
    for snippet in json.loads(Path(sys.argv[1]).read_bytes()):
        *setup, whole, streamed = ast.parse(snippet).body
        names = {}
        assert "raised" not in (outcome := run(setup, names)), outcome
        results.append([run([whole], names), run([streamed], names)])
    print(json.dumps(results))
