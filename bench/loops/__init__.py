"""Loops under `jseq.fuse`, each raced against itself without it.

A case gives `(f, params)`, or a `timing.Problem`.
"""
