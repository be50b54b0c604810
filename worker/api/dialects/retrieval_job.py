"""Plain RunPod jobs for a pooling model, in the format of RunPod's embedding worker."""

from typing import Any

from worker.api import pooling_requests
from worker.api.served import Served
from worker.errors import RequestError, excerpt
from worker.settings import Settings


def request(
    given: dict[str, Any], settings: Settings, served: Served
) -> tuple[str, dict[str, Any]]:
    """Return the route and the body for a job.

    Every key of the job except `docs` and `return_docs` is passed on to vLLM.
    """
    assert served.pooling
    body = {key: value for key, value in given.items() if key not in ("docs", "return_docs")}
    if "docs" in given and body.setdefault("documents", given["docs"]) != given["docs"]:
        raise RequestError("docs and documents differ; give one of them.", param="docs")
    if {"query", "documents"} <= body.keys():
        path = pooling_requests.RERANK
    elif "input" in body:
        path = pooling_requests.route_for_input(served.tasks)
    else:
        raise RequestError(
            "For this model the input needs input, query with documents or docs, openai_route "
            f"with openai_input, or route with body; it has {excerpt(list(given))}.",
            param="input",
        )
    return path, body if settings.auto_truncate is False else served.pooling.truncating(body)


def output(given: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    """Return the job's output, with or without the reranked documents.

    A job that sent `docs` gets them back only with `return_docs`, and then as plain text. A job
    that sent `documents` gets them back by default, in vLLM's format.
    """
    wanted = given.get("return_docs", "docs" not in given)
    documents = given.get("docs", given.get("documents"))
    for one in result.get("results", ()):
        if not wanted:
            del one["document"]
        elif "docs" in given:
            one["document"] = documents[one["index"]] if isinstance(documents, list) else documents
    return result
