"""The machine: GPUs, disks, processes, the libraries' variables, and the guards."""
