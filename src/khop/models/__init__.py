"""Model configs, networks, output heads and baselines."""
