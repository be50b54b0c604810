"""Serve a Hugging Face model with vLLM on RunPod and SageMaker."""

import sys

from worker import moved

__version__ = "0.1.0"
sys.meta_path.insert(0, moved.Finder())
