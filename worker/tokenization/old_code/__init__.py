"""Serve tokenizer code written for transformers 4.33 or earlier, with its original token ids."""
