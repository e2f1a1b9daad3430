"""Results as people read them. Imports no torch."""
