"""Predicting a label for every graph, molecule or record."""
