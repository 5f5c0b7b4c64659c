"""Graph neural network layers, built on `khop.ops`. Each is called as `layer(graph, h)`."""

from khop.nn.attention import GAT, GCT, DotAttention, GATv2, GraphTransformer
from khop.nn.convolution import GCN, GIN, SAGE, Relational
from khop.nn.decoders import ComplEx, DistMult, Dot
from khop.nn.dense import MLP, Linear
from khop.nn.gnn import GNN
from khop.nn.graph_network import GraphNetwork
from khop.nn.hetero import HeteroAttention, HeteroLinear, HeteroSAGE
from khop.nn.pairs import PairAttention
from khop.nn.registry import LAYERS
from khop.nn.time_encoder import TimeEncoder

__all__ = [
    "GAT",
    "GCN",
    "GCT",
    "GIN",
    "GNN",
    "LAYERS",
    "MLP",
    "SAGE",
    "ComplEx",
    "DistMult",
    "Dot",
    "DotAttention",
    "GATv2",
    "GraphNetwork",
    "GraphTransformer",
    "HeteroAttention",
    "HeteroLinear",
    "HeteroSAGE",
    "Linear",
    "PairAttention",
    "Relational",
    "TimeEncoder",
]
