"""NVIDIA apex's fused norms, which take PyTorch's arguments. Unlike PyTorch's, they cast down under autocast."""

from apex.normalization import FusedLayerNorm, FusedRMSNorm

__all__ = ["FusedLayerNorm", "FusedRMSNorm"]
