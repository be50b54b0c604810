"""One small model on the Hub stub, under an S3 prefix and in an archive on S3, behind a proxy."""

import contextlib
import hashlib
import io
import json
import os
import random
import struct
import tarfile
from unittest import mock

import boto3

from tests.harness.hub import Hub
from tests.harness.proxy import Proxy

KINDS = ("hub", "s3", "archive")
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def weights(seed, size=300_000, name="w"):
    header = json.dumps(
        {name: {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    ).encode()
    return struct.pack("<Q", len(header)) + header + random.Random(seed).randbytes(size)


def write_model(folder):
    folder.mkdir()
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "model.safetensors").write_bytes(weights(0))
    return folder


def packed(folder, mode="w:gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, format=tarfile.GNU_FORMAT) as tar:
        tar.add(folder, ".")
    return file.getvalue()


def contents(folder):
    paths = (path for path in folder.iterdir() if path.name != ".complete.json")
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def leftovers(root):
    return [*root.rglob(".partial-*"), *root.rglob("*.incomplete")]


class Store(contextlib.ExitStack):
    """`aws` is that fixture's value. `env` has the variables that lead to the model."""

    def __init__(self, kind, folder, aws):
        super().__init__()
        self.kind, self.folder = kind, folder
        if kind == "hub":
            self.hub = self.enter_context(Hub({"org/model": folder}))
            self.proxy = self.enter_context(Proxy(self.hub.url))
            self.env = {"MODEL_NAME": "org/model", "HF_ENDPOINT": self.proxy.url}
            self.listing, self.weights = "GET /api/", r"GET .*\.safetensors"
            return
        self.s3 = boto3.client("s3", endpoint_url=aws["AWS_ENDPOINT_URL"])
        self.s3.create_bucket(Bucket="models")
        self.publish()
        self.proxy = self.enter_context(Proxy(aws["AWS_ENDPOINT_URL"]))
        self.env = aws | {"AWS_ENDPOINT_URL": self.proxy.url, "MODEL_NAME": "s3://models/m"}
        self.listing, self.weights = "list-type", r"GET .*\.safetensors"
        if kind == "archive":
            self.env["MODEL_NAME"] = "s3://models/m.tar.gz"
            self.listing, self.weights = "HEAD|bytes=0-0$", r"GET .*\.tar\.gz"
        self.enter_context(mock.patch.dict(os.environ, AWS_ENDPOINT_URL=self.proxy.url))

    def publish(self):
        """Make the store hold what `folder` holds now."""
        if self.kind == "hub":
            self.hub.commit = hashlib.sha1(str(contents(self.folder)).encode()).hexdigest()
        elif self.kind == "archive":
            self.s3.put_object(Bucket="models", Key="m.tar.gz", Body=packed(self.folder))
        else:
            for path in self.folder.iterdir():
                self.s3.put_object(Bucket="models", Key=f"m/{path.name}", Body=path.read_bytes())
