"""Finds the scans in a function, and runs each on its fastest back end."""
