"""Planning a run and driving it through pytest. Imports no torch."""
