"""Carries a recurrence through JAX's transforms, and picks its back end."""
