"""The public functions, which check their arguments and then run."""
