"""Back ends that are XLA's own operations, and so run on any device."""
