"""From a model name to a local, checked folder. Only `merge` imports torch."""
