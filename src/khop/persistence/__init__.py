"""The model file, its migrations, checkpoints and the run directory."""
