"""Parsing of column values, and the encoders of features, labels and molecules."""
