"""Compiles a narrow loop to machine code, with one row in each vector lane."""
