"""The same tables, from a model that was cast as a whole, as by model.half()."""

from llama_rotary import example, fixed, reference

__all__ = ["example", "fixed", "reference"]
