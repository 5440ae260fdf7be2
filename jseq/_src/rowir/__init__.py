"""A step as a graph of operations on the vectors of one row of the batch."""
