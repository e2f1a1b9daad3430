"""Auditing a whole model. docs/method/audit.md describes the method."""
