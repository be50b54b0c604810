"""A model's and an adapter's tensors: reading their headers, checking, repairing and merging."""
