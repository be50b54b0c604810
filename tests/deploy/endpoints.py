"""A running endpoint of each kind, around the scripted engine."""

import contextlib

from tests.harness.commands import IMAGE_AND_ROLE, run
from tests.harness.server import free_port
from tests.harness.tiny_worker import tiny_worker

KINDS = ("url", "queue", "load-balancer", "sagemaker", "async")


@contextlib.contextmanager
def endpoint(request, kind, **env):
    """Yields the arguments that name the endpoint. `request` is pytest's."""
    if kind == "url":
        port = free_port()
        with tiny_worker({"PORT": port, "HOST": "127.0.0.1", **env}, "serve") as process:
            process.wait_for_log("Listening on")
            yield ["--url", f"http://127.0.0.1:{port}/v1"]
        return
    given = [f"--env={name}={value}" for name, value in ({"MODEL_NAME": "org/3b"} | env).items()]
    request.getfixturevalue("hub")
    if kind in ("queue", "load-balancer"):
        request.getfixturevalue("runpod")
        named = ["runpod", "chat"]
        given += ["--image=i:1", "--gpu=L4", *(["--load-balancer"] if kind != "queue" else [])]
    else:
        import boto3

        request.getfixturevalue("sagemaker").start_worker = tiny_worker
        named = ["sagemaker", "chat"]
        given += [*IMAGE_AND_ROLE, "--instance-type=ml.g6.xlarge"]
        if kind == "async":
            boto3.client("s3").create_bucket(Bucket="answers")
            given.append("--async=s3://answers/chat/")
    deployed = run("deploy", *named, *given, "--skip-request")
    assert deployed.error is None, deployed.all
    yield named
