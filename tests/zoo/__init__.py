"""Kernels with planted faults, and sound kernels written in other ways than stock PyTorch's."""
