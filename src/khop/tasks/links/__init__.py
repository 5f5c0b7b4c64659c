"""Predicting which pairs of nodes are linked."""
