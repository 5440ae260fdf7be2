"""Runs a kernel on each device's shard."""
