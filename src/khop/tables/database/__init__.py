"""Relational databases: their sources, their schema, and the rows that their keys link."""
