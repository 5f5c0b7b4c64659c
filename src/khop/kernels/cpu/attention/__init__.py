"""Fused attention: scores, softmax and aggregation in one pass, with no per-edge intermediates.

A node's edges are processed in blocks. For each head, the scores of a block are written to a small
buffer, where the softmax is vectorized across edges. The forward pass saves one log-sum-exp per
node and head, from which the backward pass recomputes the weights.
"""

from khop.kernels.cpu.attention.backward import attend_backward
from khop.kernels.cpu.attention.forward import attend
from khop.kernels.cpu.attention.scores import SCORES, AttentionArrays, AttentionEdges

__all__ = ["SCORES", "AttentionArrays", "AttentionEdges", "attend", "attend_backward"]
