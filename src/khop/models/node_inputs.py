"""The inputs of a node model. Held-out labels are masked here, so no model can see them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from khop.data.dataset import Dataset
from khop.models.config import ModelConfig
from khop.models.heads import EncodedLabels, Heads
from khop.models.loaders import LabelFeatureFunction, NodeLoader, NodePredicate
from khop.models.node_network import InputShape, NodeNetwork
from khop.models.trained_network import TrainedNetwork
from khop.utils.memmap import concatenate_to_memmap

ROW_CHUNK_SIZE = 1 << 16


@dataclass(frozen=True)
class NodeInputs:
    dataset: Dataset
    loader: NodeLoader
    heads: Heads
    is_visible: NodePredicate
    """Maps node indices to a mask of those whose labels may be inputs."""
    nodes: np.ndarray | None = None
    """The nodes to predict, or None for all."""

    @cached_property
    def output_nodes(self) -> np.ndarray:
        return np.arange(self.loader.num_nodes) if self.nodes is None else self.nodes

    def has_visible_label(self, nodes: np.ndarray) -> np.ndarray:
        masks = [target.is_labelled[nodes] for target in self.dataset.examples.targets]
        return self.is_visible(nodes) & np.any(masks, axis=0)

    def find_labelled_nodes(self) -> np.ndarray:
        return np.flatnonzero(self.has_visible_label(np.arange(self.loader.num_nodes)))

    def encode_labels(self, nodes: np.ndarray) -> EncodedLabels:
        targets = [target[nodes] for target in self.dataset.examples.targets]
        return self.heads.encode(targets, self.is_visible(nodes))

    @cached_property
    def labels(self) -> EncodedLabels:
        """The visible labels of all nodes in the graph."""
        return self.encode_labels(np.arange(self.loader.num_nodes))

    @cached_property
    def has_label_nearby(self) -> Tensor:
        mask = self.loader.compute_reachable_mask(self.has_visible_label, self.output_nodes)
        return torch.from_numpy(mask)

    def hide_labels(
        self, is_hidden: NodePredicate = lambda nodes: np.ones(len(nodes), bool)
    ) -> Self:
        return replace(self, is_visible=lambda nodes: self.is_visible(nodes) & ~is_hidden(nodes))

    def get_label_feature_function(self, config: ModelConfig) -> LabelFeatureFunction | None:
        if not config.label_inputs:
            return None
        return lambda nodes: to_label_features(self.heads, self.encode_labels(nodes))

    def compute_out_of_fold(self, compute: Callable[[Self], Tensor]) -> Tensor:
        """Return `compute(self)`, cross-fitted so that no node's row depends on its own label.

        Unlabelled nodes see all labels, and labelled nodes those outside their fold.
        """
        if not self.has_visible_label(nodes := self.output_nodes).any():
            return compute(self)
        folds = (get_folds := self.loader.assign_folds(self.has_visible_label))(nodes)

        def is_in_fold(fold: int, indices: np.ndarray) -> np.ndarray:
            return get_folds(indices) == fold

        results, positions = {}, np.empty(len(nodes), np.int64)
        for fold in np.unique(folds).tolist():
            inputs = self if fold < 0 else self.hide_labels(partial(is_in_fold, fold))
            results[fold] = compute(replace(inputs, nodes=nodes[folds == fold])).numpy()
            positions[folds == fold] = np.arange(len(results[fold]))

        def gather_chunk(start: int) -> np.ndarray:
            chunk_folds, indices = (x[start : start + ROW_CHUNK_SIZE] for x in (folds, positions))
            rows = np.empty((len(indices), results[chunk_folds[0]].shape[1]), np.float32)
            for fold, result in results.items():
                rows[chunk_folds == fold] = result[indices[chunk_folds == fold]]
            return rows

        chunks = map(gather_chunk, range(0, len(nodes), ROW_CHUNK_SIZE))
        return torch.from_numpy(concatenate_to_memmap(chunks, len(nodes)))


def to_label_features(heads: Heads, labels: EncodedLabels) -> Tensor:
    """Return the centred labels, and an indicator of the nodes that have any."""
    return torch.cat([heads.to_features(labels), labels.mask.amax(1, keepdim=True)], 1)


def create_label_network(config: ModelConfig, shape: InputShape, num_outputs: int) -> NodeNetwork:
    network = NodeNetwork(config, shape, num_outputs, (num_outputs + 1) * config.label_inputs)
    for parameter in network.gnn.lead_out.parameters() if network.gnn.lead_out else ():
        parameter.data.zero_()  # Start from the constant prediction.
    return network


class TrainedNodeNetwork(TrainedNetwork):
    @property
    def uses_labels(self) -> bool:
        return self.config.label_inputs

    def load_module(self, inputs: NodeInputs) -> NodeNetwork:
        shape, num_outputs = inputs.loader.get_input_shape(self.config), inputs.heads.num_outputs
        return self.get_module(create_label_network, inputs.loader.device, shape, num_outputs)

    def predict(self, inputs: NodeInputs, hidden: bool = False) -> Tensor:
        """Return the scores or, with `hidden`, the last hidden representations."""
        network = self.load_module(inputs)

        def compute(inputs: NodeInputs) -> Tensor:
            labels = inputs.get_label_feature_function(self.config)
            return inputs.loader.predict(network, inputs.nodes, labels, hidden).cpu()

        return inputs.compute_out_of_fold(compute) if self.uses_labels else compute(inputs)
