"""Models that score links."""
