"""The definition: `lax.scan` over a cell's step, with the laws of masks and resets."""
