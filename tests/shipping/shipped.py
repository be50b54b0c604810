"""What the project says of the image that it ships."""

import argparse
import re

from tests.harness.processes import ROOT
from worker.deploy.runpod import api_requests

(VLLM_VERSION,) = re.findall(r"^ARG VLLM_VERSION=(.*)", (ROOT / "Dockerfile").read_text(), re.M)


def cuda_that_deploy_asks_for(image):
    return api_requests.min_cuda(argparse.Namespace(cuda=None, image=image), None)
