"""Constrained output: which back end compiles a grammar, at what cost, and whether it held."""
