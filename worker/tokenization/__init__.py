"""Tokenizer checks, chat templates, start and end tokens, and tokenizer code of old models."""
