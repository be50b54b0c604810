"""The machine: GPUs, disks, processes, the libraries' variables, and the guards
against prompts and against media URLs that lead to private addresses.
"""
