"""Lets the scripts in this folder import `worker` from a checkout that is not installed."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from worker.deploy.sagemaker.resources import *
