"""Compare the worker's answers with those of transformers and peft."""
