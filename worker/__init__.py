"""Serve a Hugging Face model with vLLM on RunPod and SageMaker."""

__version__ = "0.1.0"
