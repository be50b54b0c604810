"""Build and run images with Docker where there is an engine, else with buildah."""

import json
import os
import shutil
import subprocess
import uuid

import psutil

from tests.harness.processes import NO_OUTSIDE_CALLS, SMALL_ENGINE, Process

_BUILDAH = {"BUILDAH_ISOLATION": "chroot", "STORAGE_DRIVER": "overlay"}


def _output(*command):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | _BUILDAH, text=True, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout.strip()


def _pairs(flag, values):
    return [word for name, value in values.items() for word in (flag, f"{name}={value}")]


def _run_options(env, volumes):
    variables = NO_OUTSIDE_CALLS | SMALL_ENGINE | {"HOST": "127.0.0.1"} | env
    return [*_pairs("--env", variables), *(f"--volume={volume}" for volume in volumes)]


class Docker:
    root_image = "debian:bookworm-slim"

    def build(self, tag, file, context, arguments, *more):
        options = ["--network", "host", "-t", tag, "-f", file, *_pairs("--build-arg", arguments)]
        _output("docker", "build", *options, *more, context)

    def config(self, tag):
        return json.loads(_output("docker", "inspect", tag))[0]["Config"]

    def architecture(self, tag):
        return json.loads(_output("docker", "inspect", tag))[0]["Architecture"]

    def run(self, tag, env, arguments, *, volumes=(), network=True):
        options = ["--rm", "--network", "host" if network else "none", *_run_options(env, volumes)]
        return Process(["docker", "run", *options, tag, *arguments], {})

    def terminate(self, container):
        container.popen.terminate()

    def close(self):
        pass


class Buildah:
    root_image = "localhost/llm-worker-test-root"

    def __init__(self):
        self._containers = {}
        if subprocess.run(
            ["buildah", "info"], env=os.environ | _BUILDAH, capture_output=True
        ).returncode:
            _BUILDAH["STORAGE_DRIVER"] = "vfs"  # Works anywhere, but copies the image at each step.
        if self.root_image not in _output("buildah", "images"):
            self._make_root()

    def _make_root(self):
        """A minimal Debian, so that nothing has to be pulled. It trusts what this machine does."""
        container = _output("buildah", "from", "scratch")
        folder = _output("buildah", "mount", container)
        _output("debootstrap", "--variant=minbase", "bookworm", folder)
        shutil.copyfile("/etc/ssl/certs/ca-certificates.crt", f"{folder}/etc/host-ca.crt")
        trust = dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT"), "/etc/host-ca.crt")
        _output("buildah", "config", *_pairs("--env", trust), container)
        _output("buildah", "commit", "--rm", container, self.root_image)

    def build(self, tag, file, context, arguments, *more):
        options = ["--format", "docker", "-t", tag, "-f", file, *_pairs("--build-arg", arguments)]
        layers = [] if _BUILDAH["STORAGE_DRIVER"] == "vfs" else ["--layers"]
        _output("buildah", "build", "--pull-never", *layers, *options, *more, context)

    def config(self, tag):
        return self._inspect(tag)["config"]

    def architecture(self, tag):
        return self._inspect(tag)["architecture"]

    def _inspect(self, tag):
        return json.loads(_output("buildah", "inspect", "--type", "image", tag))["Docker"]

    def run(self, tag, env, arguments, *, volumes=(), network=True):
        if tag not in self._containers:
            name = f"llm-worker-test-{uuid.uuid4().hex[:8]}"
            self._containers[tag] = _output("buildah", "from", "--pull-never", "--name", name, tag)
        command = ["buildah", "run", *_run_options(env, volumes), self._containers[tag], "--"]
        command += [*self.config(tag)["Entrypoint"], *arguments]
        if not network:
            command[:0] = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        return Process(command, _BUILDAH)

    def terminate(self, container):
        """buildah kills on any signal, so signal the container's first process, as Docker does."""
        descendants = psutil.Process(container.popen.pid).children(recursive=True)
        next(p for p in descendants if "buildah" not in p.cmdline()[0]).terminate()

    def close(self):
        for container in self._containers.values():
            _output("buildah", "rm", container)


def available():
    if (
        shutil.which("docker")
        and not subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        return Docker()
    missing = [tool for tool in ("buildah", "debootstrap", "ip") if not shutil.which(tool)]
    assert not missing, (
        f"Start Docker, or install {missing} (Debian: buildah debootstrap iproute2)."
    )
    return Buildah()
