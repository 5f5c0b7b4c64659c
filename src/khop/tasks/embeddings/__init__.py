"""A vector for every node, learned without labels."""
