"""Scores the suite, and two common ways of testing kernels, on the zoo."""
