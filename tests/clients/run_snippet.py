"""Run in the clients' environment: a snippet, with each of its last two statements on its own.

Prints, for each version of the snippet that it is given, what those two printed or raised.
"""

import ast
import contextlib
import io
import json
import os
import sys
import traceback


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        os.write(2, f"A client tried to reach {arguments[0]}.\n".encode())
        os._exit(1)


def point_litellm_at_the_runtime():
    """It builds SageMaker's URL itself, and reads no variable that changes it."""
    import litellm

    original = litellm.completion

    def completion(*arguments, **options):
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
    results = []
    for snippet in sys.argv[1:]:
        if "sagemaker_chat/" in snippet and not results:
            point_litellm_at_the_runtime()
        *setup, whole, streamed = ast.parse(snippet).body
        names = {}
        assert "raised" not in (outcome := run(setup, names)), outcome
        results.append([run([whole], names), run([streamed], names)])
    print(json.dumps(results))
