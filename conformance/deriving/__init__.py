"""Making an op out of a plain PyTorch reference and one example of its arguments."""
