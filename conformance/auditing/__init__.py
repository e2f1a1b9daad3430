"""Auditing a whole model. docs/audit.md describes the method."""
