"""The routes of vLLM's app that a caller may reach.

Paths are listed one by one, not by prefix, because vLLM adds routes in every release and has admin
routes under /v1/ too.
"""

from worker.api import failures
from worker.errors import RequestError, did_you_mean, excerpt

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MODELS = "/v1/models"
METRICS = "/metrics"
VERSION = "/version"
AMENDED = (MODELS, VERSION)  # `Gateway.json` adds to vLLM's answers on these routes.
GENERATING = (CHAT, f"{CHAT}/batch", COMPLETIONS, "/v1/responses", "/v1/messages")

_POST = f"""{CHAT} {CHAT}/batch {COMPLETIONS} /v1/responses /v1/messages /v1/messages/count_tokens
    /v1/embeddings /v2/embed /pooling /classify /score /v1/score /rerank /v1/rerank /v2/rerank
    /v1/audio/transcriptions /v1/audio/translations /tokenize /detokenize""".split()
ALLOWED = dict.fromkeys(_POST, "POST") | dict.fromkeys((MODELS, "/health", VERSION, METRICS), "GET")


def require_allowed(method: str, path: str) -> None:
    if path not in ALLOWED:
        raise failures.not_found(
            f"The route {excerpt(path)} is not served.{did_you_mean(path, ALLOWED)} "
            f"Served: {', '.join(ALLOWED)}."
        )
    if method != ALLOWED[path]:
        needs = "POST, with a body" if ALLOWED[path] == "POST" else "GET, without a body"
        raise RequestError(f"{path} takes {needs}.", 405, "MethodNotAllowedError")
