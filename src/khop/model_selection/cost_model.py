"""The cost of training, estimated from sizes alone so that a search is reproducible.

One unit is about a nanosecond on two cores of a recent processor.
"""

import math

from khop.data.graph_data import GraphData
from khop.models.config import ModelConfig
from khop.models.loaders import NodeLoader

LAYER_OVERHEAD = 1e6  # The interpreter overhead of one layer call.
ELEMENTWISE_COST, MATMUL_COST, MESSAGE_COST = 3.0, 0.03, 0.1
PARAMETER_COST, OUTPUT_COST = 5.0, 15.0
SAMPLING_COST, UNCACHED_MESSAGE_COST = 20.0, 0.3
MIN_MESSAGE_WIDTH = 32  # A narrower message costs as much as one of this width.


def estimate_full_batch_cost(config: ModelConfig, loader: NodeLoader, num_outputs: int) -> float:
    """Estimate the cost of one full-batch training step of `config`."""
    num_nodes, num_edges = loader.num_nodes, loader.graph.edges.num_edges
    hidden, num_directions = config.hidden, len(loader.directions)

    def estimate_layer_cost(matmul_count: int, message_count: int, width: int) -> float:
        per_value = ELEMENTWISE_COST * (1 + config.residual) + MATMUL_COST * matmul_count * hidden
        per_node = width * per_value
        edge_cost = num_edges * MESSAGE_COST * message_count * max(width, MIN_MESSAGE_WIDTH)
        return LAYER_OVERHEAD + num_nodes * per_node + edge_cost

    matmul_count, message_count = config.layer_spec.node_cost, config.layer_spec.edge_cost
    widths = [hidden] * (config.depth - 1) + [hidden if config.residual else num_outputs]
    layer_cost = sum(estimate_layer_cost(matmul_count, message_count, width) for width in widths)
    linear_count = config.residual + config.feed_forward * config.depth / 2
    input_cost = num_nodes * loader.dense.shape[1] * MATMUL_COST / 2
    input_cost += loader.sparse.nnz * MESSAGE_COST * 2 + loader.sparse.shape[1] * PARAMETER_COST
    input_cost *= hidden * (1 if config.residual else matmul_count)
    output_cost = config.smoothing * num_directions * estimate_layer_cost(0, 1, num_outputs) / 2
    output_cost += num_nodes * num_outputs * OUTPUT_COST
    linear_cost = linear_count * estimate_layer_cost(1, 0, hidden)
    return LAYER_OVERHEAD + input_cost + num_directions * layer_cost + linear_cost + output_cost


def estimate_mini_batch_cost(config: ModelConfig, loader: NodeLoader, num_outputs: int) -> float:
    """Estimate the cost of one training step of `config` on a sampled subgraph."""
    num_nodes, hidden, num_directions = loader.num_nodes, config.hidden, len(loader.directions)
    matmul_count, message_count = config.layer_spec.node_cost, config.layer_spec.edge_cost
    degree = loader.graph.edges.num_edges / num_nodes
    input_width = loader.dense.shape[1] + loader.sparse.nnz / num_nodes
    subgraph_size: float = min(config.batch_size, num_nodes)
    frontier_size, num_edges = subgraph_size, 0.0
    cost = LAYER_OVERHEAD + subgraph_size * num_outputs * OUTPUT_COST
    cost += loader.sparse.shape[1] * hidden * PARAMETER_COST
    for hop, fanout in enumerate(config.fanout, 1):
        width = input_width if hop == config.depth else hidden
        neighbour_count = degree if fanout < 0 else min(degree, fanout)
        new_edge_count = frontier_size * num_directions * neighbour_count * bool(message_count)
        num_edges += new_edge_count
        message_width = max(width, MIN_MESSAGE_WIDTH)
        per_edge = SAMPLING_COST + UNCACHED_MESSAGE_COST * message_count * message_width
        cost += LAYER_OVERHEAD + num_edges * per_edge
        cost += subgraph_size * hidden * (ELEMENTWISE_COST + MATMUL_COST * matmul_count * width)
        frontier_size = (num_nodes - subgraph_size) * -math.expm1(-new_edge_count / num_nodes)
        subgraph_size += frontier_size
    per_node = hidden * (2 * ELEMENTWISE_COST + MATMUL_COST * input_width)
    return cost + config.residual * subgraph_size * per_node


def estimate_training_bytes(config: ModelConfig, graph: GraphData, num_outputs: int) -> float:
    """Estimate the peak memory of a full-batch fit, including its baselines."""
    features, depth = graph.nodes.features, config.depth if "depth" in config else 3
    floats_per_node = 3 * features.dense.shape[1] + 16 * num_outputs + 300
    floats_per_node += 4 * config.hidden * depth * (1 + graph.edges.schema.is_directed)
    if not features.width:  # An embedding table, and the optimizer's state for it.
        floats_per_node += 12 * config.hidden
    return 1e9 + 4 * len(graph.nodes) * floats_per_node + 100 * graph.edges.num_edges
