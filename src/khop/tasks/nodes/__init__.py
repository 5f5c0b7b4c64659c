"""Predicting a label for every node."""
