"""Timing a matrix's kernels. `contender` and `contest` run in a worker, and only they import torch."""
