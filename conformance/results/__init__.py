"""The results file, which joins running to reporting. Imports no torch."""
