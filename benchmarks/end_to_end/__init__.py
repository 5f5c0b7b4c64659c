"""Every command and method, compared with an equivalent pandas and PyG script."""
