"""Estimate a model's GPU memory from its config and tensor headers, without torch or vLLM."""
