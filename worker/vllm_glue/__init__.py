"""The code that adapts the worker to vLLM: its options, parsers, error texts and patches.

Outside this package, only `worker.engine` and `worker.tokenizer` import vLLM.
"""
