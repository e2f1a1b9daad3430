"""Other libraries' kernels as drop-ins for the ops, listed in catalog.yaml.

A wrapper converts conventions only. It never casts or copies a floating-point tensor to get round a library's fault.
"""
