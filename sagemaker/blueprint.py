import resources  # noqa: F401

from worker.deploy.sagemaker.api_requests import *
