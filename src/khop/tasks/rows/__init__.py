"""Prediction for the rows of a database."""
