"""Node selection and loader creation, shared by `NodePredictor` and `Embedder`."""

from typing import Any

import numpy as np
import torch

from khop.data.dataset import Dataset
from khop.data.graph_data import GraphData
from khop.data.inspection import describe_dataset
from khop.model_selection.sampling import describe_memory_shortage
from khop.models.loaders import FullBatchLoader, NodeLoader, SampledLoader
from khop.models.node_vocabulary import NodeVocabulary
from khop.options.training import SamplingOptions
from khop.options.values import get_overrides
from khop.tables.ids import NodeIds
from khop.tables.queries import read_selected_nodes
from khop.training.context import Context


def describe_and_select_sampling(
    dataset: Dataset, options: Any, num_outputs: int, context: Context
) -> bool:
    """Log a description of `dataset`, and return whether to train on sampled neighbourhoods."""
    graph = dataset.graph
    if options.model == "mlp" and not (graph.nodes.features.width or graph.is_memory_mapped):
        dataset.notes.append("With no features, mlp uses the neighbours' ids as inputs.")
    context.log_to_report(*describe_dataset(dataset))
    if graph.is_memory_mapped:
        context.log_to_report("Training on sampled neighbourhoods, from the store.")
    is_distributed = context.process_group.size > 1
    if graph.is_memory_mapped or is_distributed or get_overrides(options, SamplingOptions):
        return True
    if note := describe_memory_shortage(graph, options, num_outputs, context):
        context.log_to_report(note)
        dataset.notes.append(note)
    return bool(note)


def select_nodes(graph: GraphData, only: Any) -> tuple[NodeIds, np.ndarray | None]:
    """Return the ids in `only` and their indices, or all ids and None if `only` is None."""
    if only is None:
        return graph.nodes.ids, None
    ids, nodes = read_selected_nodes(only, graph.nodes.ids.name, graph.nodes.ids.get_indexer)
    return NodeIds(ids), nodes


def create_loader(
    graph: GraphData, device: torch.device, vocabulary: NodeVocabulary | None, use_sampling: bool
) -> NodeLoader:
    if use_sampling or graph.is_memory_mapped:
        return SampledLoader(graph, device)
    return FullBatchLoader(graph, device, vocabulary)
