"""Evaluation metrics and their bootstrap intervals."""
