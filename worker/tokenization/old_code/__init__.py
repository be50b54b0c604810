"""Serve tokenizer code that was written for transformers 4.33 or earlier, with the ids of then."""
