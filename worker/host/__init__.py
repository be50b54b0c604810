"""The machine that the worker runs on: its GPUs, disks, processes and environment variables.

Two guards are here too: one stops transformers from asking questions on the terminal, and one
refuses media URLs that lead to private addresses.
"""
