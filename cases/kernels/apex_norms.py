"""NVIDIA apex's fused norms, which are drop-ins as they are."""

from apex.normalization import FusedLayerNorm, FusedRMSNorm

__all__ = ["FusedLayerNorm", "FusedRMSNorm"]
