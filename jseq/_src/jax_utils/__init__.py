"""Tools for jaxprs and JAX's types that know nothing of recurrences."""
