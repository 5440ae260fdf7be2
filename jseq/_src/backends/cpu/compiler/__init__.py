"""Compiles a row graph into bytecode for the CPU kernel's interpreter."""
