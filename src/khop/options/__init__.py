"""The option dataclasses that the command line and the estimators share."""
