"""Models of whole graphs, molecules and records."""
