"""The words that every layer shares: ops, profiles, number formats, precisions and cells. Imports no torch."""
