"""The public API. Importing it does not import torch."""
