"""The benchmark networks in khop, built with its public interface."""

from benchmarks.graphs import DROPOUT, HEADS, NUM_RELATIONS
from benchmarks.libraries import Edges
from benchmarks.measure import COMPILE_MESSAGE
from khop import Graph, kernels, nn, ops

(compile_listener := kernels.install_compile_listener(lambda: print(COMPILE_MESSAGE))).__enter__()
aggregate = ops.aggregate


def build_graph(edges: Edges, model: str) -> Graph:
    relation = edges.relation if model == "relational" else None
    return Graph(edges.source, edges.target, num_nodes=edges.num_nodes, relation=relation)


def build_network(model: str, widths: list[int]) -> nn.GNN:
    relations = NUM_RELATIONS if model == "relational" else 0
    return nn.GNN(model, widths, DROPOUT, heads=HEADS, relations=relations)
