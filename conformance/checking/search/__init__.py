"""The search for an input on which a kernel fails, beyond the named profiles. docs/method/inputs.md describes it."""
