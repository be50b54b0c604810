"""How much GPU memory a model needs, from its config and tensor headers. Needs no torch or vLLM."""
