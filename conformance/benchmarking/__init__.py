"""Timing a matrix's kernels. `timed_kernel` and `rounds` run in a worker, and only they import torch."""
