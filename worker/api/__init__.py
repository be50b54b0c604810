"""Translate each client's request format (its dialect) into in-process calls to an ASGI app."""
