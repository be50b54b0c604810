"""Send a chat message, or a JSON body, to a SageMaker endpoint."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from botocore.config import Config

from worker.deploy.sagemaker import resources
from worker.deploy.sagemaker.resources import ScriptError


def main() -> None:
    parser = resources.parser(__doc__)
    parser.add_argument("text", help="a chat message, or a whole request as JSON")
    parser.add_argument("--stream", action="store_true", help="print the text as it arrives")
    parser.add_argument("--max-tokens", type=int, default=256, help="for a chat message")
    parser.add_argument("--component", help="an inference component, such as an adapter")
    options = parser.parse_args()
    body = {
        "messages": [{"role": "user", "content": options.text}],
        "max_tokens": options.max_tokens,
    }
    if options.text.lstrip().startswith("{"):
        try:
            body = json.loads(options.text)
        except ValueError as error:
            raise ScriptError(f"The request is not valid JSON: {error}") from None
    stream = options.stream or bool(body.get("stream"))
    request = {
        "EndpointName": options.name,
        "ContentType": "application/json",
        "Body": json.dumps(body | ({"stream": True} if stream else {})),
    } | ({"InferenceComponentName": options.component} if options.component else {})
    # A retry would generate, and bill, the answer again.
    config = Config(read_timeout=480, retries={"total_max_attempts": 1})
    runtime = resources.client("sagemaker-runtime", options, config=config)
    if stream:
        for event in events(runtime.invoke_endpoint_with_response_stream(**request)["Body"]):
            print(text_of(event), end="", flush=True)
        print()
    else:
        print(runtime.invoke_endpoint(**request)["Body"].read().decode())


def events(parts: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """SageMaker cuts the stream anywhere, so a line counts only once it is complete."""
    pending = b""
    for part in parts:
        *lines, pending = (pending + part["PayloadPart"]["Bytes"]).split(b"\n")
        yield from (json.loads(line[line.index(b"{") :]) for line in lines if b"{" in line)


def text_of(event: dict[str, Any]) -> str:
    if "error" in event:
        raise ScriptError(json.dumps(event["error"]))
    if token := event.get("token"):
        return "" if token.get("special") else str(token["text"])
    choice = (event.get("choices") or [{}])[0]
    return choice.get("text") or choice.get("delta", {}).get("content") or ""
