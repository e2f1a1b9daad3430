"""From matrix.yaml and the command line to a list of cells. Imports no torch."""
