"""Predictive queries: their syntax, their values on a database, and their examples."""
