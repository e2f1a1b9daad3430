"""The types that case modules are written against. Importing them does not import torch."""
