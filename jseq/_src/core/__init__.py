"""Cells, parameters and dtypes, which every other part shares."""
