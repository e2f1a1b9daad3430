"""Judging every operator that PyTorch's own tests describe. docs/sweep.md has the method."""
