"""Explanations by occlusion: each node, edge or column is removed in turn, and the model rerun.

Occlusion needs no gradient, so it supports every ensemble member, including decision trees. The
occluded copies of a neighbourhood are batched into one graph, for a single forward pass.
"""
