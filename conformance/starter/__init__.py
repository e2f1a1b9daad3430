"""The files that `conformance init` writes."""
