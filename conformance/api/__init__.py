"""The public functions. Importing them does not import torch."""
