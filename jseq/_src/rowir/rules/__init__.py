"""How each of JAX's primitives becomes nodes of a row graph."""
