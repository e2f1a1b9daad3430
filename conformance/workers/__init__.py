"""The processes that kernels run in, and their supervision."""
