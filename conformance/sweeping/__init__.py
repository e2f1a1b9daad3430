"""Judging every operator that PyTorch's own tests describe. docs/method/comparing.md has the method."""
