"""Comparing two results files. Imports no torch."""
