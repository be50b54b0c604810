"""Request dialects, translated into socketless calls to an ASGI app."""
