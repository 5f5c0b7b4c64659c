"""The training objectives for node labels: full-batch, and on sampled neighbourhoods."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from khop.graph.devices import to_device
from khop.model_selection.evaluator import Evaluator
from khop.model_selection.sampling import MiniBatchSchedule
from khop.models.config import ModelConfig
from khop.models.loaders import LabelFeatureFunction, Subgraph
from khop.models.node_inputs import NodeInputs, create_label_network, to_label_features
from khop.models.node_network import NodeNetwork
from khop.training import Objective
from khop.training.distributed import ProcessGroup

MAX_CAPTURED_NODES = 100_000  # A larger graph keeps a GPU busy without a CUDA graph.
LABEL_INPUT_RATE = 0.6  # The fraction of the training labels that most steps use as inputs.
NO_LABEL_STEP_RATE = 0.1  # The fraction of the sampled steps with no label inputs.


class NodeObjective(Objective):
    network: NodeNetwork

    def __init__(self, config: ModelConfig, inputs: NodeInputs, val: Evaluator) -> None:
        self.config, self.inputs, self.val = config, inputs, val
        self.loader, self.heads = inputs.loader, inputs.heads
        shape = self.loader.get_input_shape(config)
        self.network = create_label_network(config, shape, self.heads.num_outputs)
        self.loader.fit_scaler(self.network)

    def _compute_scores(self, subgraph: Subgraph, labels: LabelFeatureFunction | None) -> Tensor:
        return self.network.forward_batch(self.loader.collate(self.network, subgraph, labels))


class FullBatchObjective(NodeObjective):
    """Full-batch training. `state` holds the teacher's predictions for the consistency loss."""

    def __init__(self, config: ModelConfig, inputs: NodeInputs, val: Evaluator) -> None:
        super().__init__(config, inputs, val)
        self._subgraph, device = self.loader.sample(config), self.loader.device
        self._rows = to_device(inputs.find_labelled_nodes(), device)
        self._labels = inputs.labels.to(device)
        self._train_labels = self._labels[self._rows]
        self.is_capturable = self.loader.num_nodes <= MAX_CAPTURED_NODES and not config.consistency

    def losses(self) -> Iterator[Tensor]:
        labels, features, device = self._train_labels, None, self.loader.device
        if self.config.label_inputs:
            # Masked label prediction (Shi et al., 2021). Some steps use few or no labels as
            # inputs, so that the network also works on graphs that have few or none.
            rate = LABEL_INPUT_RATE * (5 * torch.rand((), device=device) - 1).clamp(0, 1) ** 2
            is_input = torch.rand(self.loader.num_nodes, device=device) < rate
            features = to_label_features(self.heads, self._labels.mask_rows(is_input))
            features = features / LABEL_INPUT_RATE  # As in inverted dropout.
            labels = labels.mask_rows(~is_input[self._rows])
        scores = self._forward(features)
        loss = self.heads.compute_loss(scores[self._rows], labels)
        if self.state is not None:
            distance = (self.heads.to_expectation(scores) - self.state).square().sum(1).mean()
            loss = loss + self.config.consistency * distance
        yield loss

    def validate(self) -> tuple[float, ...]:
        heads, uses_labels = self.heads, self.config.label_inputs
        scores = self._forward(to_label_features(heads, self._labels) if uses_labels else None)
        if self.config.consistency:
            # Mean teacher (Tarvainen & Valpola, 2017), with sharpened class probabilities.
            is_regression = heads.is_regression.to(scores.device)
            self.state = heads.to_expectation(scores.where(is_regression, 2 * scores))
        return self.val.compute_validation_score(scores)

    def _forward(self, label_features: Tensor | None) -> Tensor:
        labels = None if label_features is None else lambda nodes: label_features
        return self._compute_scores(self._subgraph, labels)


class SampledObjective(NodeObjective):
    """Mini-batch training. `state` is the next round, and `val` indexes `inputs.output_nodes`."""

    state = 0

    def __init__(
        self,
        config: ModelConfig,
        inputs: NodeInputs,
        val: Evaluator,
        schedule: MiniBatchSchedule,
        process_group: ProcessGroup,
    ) -> None:
        super().__init__(config, inputs, val)
        self._schedule, self._process_group = schedule, process_group

    def losses(self) -> Iterator[Tensor]:
        config, group = self.config, self._process_group
        batches = self._schedule.iterate_round(
            self.state, lambda rows, seed: self.loader.sample(config, rows[group.shard], seed)
        )
        self.state += 1
        for rows, subgraph in batches:
            inputs = self.inputs.hide_labels(partial(np.isin, test_elements=rows))
            if config.label_inputs and torch.rand(()) < NO_LABEL_STEP_RATE:
                inputs = self.inputs.hide_labels()
            scores = self._compute_scores(subgraph, inputs.get_label_feature_function(config))
            labels = self.inputs.encode_labels(rows).to(self.loader.device)
            yield self.heads.compute_loss(group.pad_shard(scores, len(rows)), labels)

    def validate(self) -> tuple[float, ...]:
        labels = self.inputs.get_label_feature_function(self.config)
        batches = [self._compute_scores(subgraph, labels) for subgraph in self._val_subgraphs]
        scores = torch.zeros(len(self.inputs.output_nodes), self.heads.num_outputs)
        scores[self.val.rows] = torch.cat(batches).cpu()
        return self.val.compute_validation_score(scores)

    @cached_property
    def _val_subgraphs(self) -> list[Subgraph]:
        nodes = self.inputs.output_nodes[self.val.rows.numpy()]
        batches = np.array_split(nodes, -(-len(nodes) // self.config.batch_size))
        return [self.loader.sample(self.config, batch, self._schedule.seed) for batch in batches]
