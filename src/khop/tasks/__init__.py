"""The estimators, with the splits, metrics, baselines and files that they share."""
