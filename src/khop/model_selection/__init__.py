"""Validation, successive halving and the ensemble."""
