"""A database as a graph, and the examples to predict on it."""
