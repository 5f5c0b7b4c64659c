"""The configs that are tried for node labels, chosen from statistics of the training data."""

from dataclasses import dataclass
from typing import Self

import torch

from khop.errors import OptionError
from khop.models.config import ModelConfig, resolve_architecture
from khop.models.node_inputs import NodeInputs
from khop.options.training import Effort

MIN_HOMOPHILY_TO_SMOOTH = 0.3
FEW_LABELS_PER_OUTPUT = 50
MIN_HOMOPHILY_EDGES, MAX_HOMOPHILY_EDGES = 20, 100_000

MLP_BASELINE = ModelConfig(model="mlp", hidden=32, lr=0.03, epochs=60)
SAMPLED_MLP_BASELINE = ModelConfig(model="mlp", hidden=32, lr=0.01, steps=300)
NO_LABEL_INPUTS = ModelConfig(label_inputs=False)
_SAGE = ModelConfig(model="sage")
_GAT = ModelConfig(model="gat")
_WIDTH_128 = ModelConfig(hidden=128)
_APPNP = ModelConfig(model="mlp", smoothing=10, consistency=2.0)
_SMOOTHED_GCN = ModelConfig(model="gcn", smoothing=2, consistency=1.0)
_RESIDUAL = ModelConfig(model="sage", residual=True, structure=True, label_inputs=True)
_RESIDUAL_GCN = _RESIDUAL | ModelConfig(model="gcn", depth=3)
_FEED_FORWARD = _RESIDUAL | ModelConfig(depth=3, feed_forward=True)
_DEEP = _RESIDUAL | ModelConfig(depth=10, hidden=32, dropout=0.1, lr=0.01)


@dataclass(frozen=True)
class DatasetStatistics:
    label_count: int
    has_few_labels: bool
    is_high_dimensional: bool
    is_featureless: bool
    has_relations: bool

    @classmethod
    def from_inputs(cls, inputs: NodeInputs, label_count: int) -> Self:
        loader = inputs.loader
        has_few = label_count < FEW_LABELS_PER_OUTPUT * inputs.heads.num_outputs
        has_relations = bool(loader.graph.edges.schema.relations)
        is_featureless = loader.is_featureless
        return cls(label_count, has_few, loader.is_high_dimensional, is_featureless, has_relations)


def compute_homophily(inputs: NodeInputs) -> float | None:
    """Return the label correlation across edges, or None if too few have both labels."""
    graph, is_labelled = inputs.loader.graph.edges.graph, inputs.labels.mask.any(1)
    source, target = graph.source, graph.target
    edges = (is_labelled[source] & is_labelled[target] & (source != target)).nonzero()[:, 0]
    if len(edges) < MIN_HOMOPHILY_EDGES:
        return None
    edges = edges[:: 1 + len(edges) // MAX_HOMOPHILY_EDGES]
    labels = inputs.heads.to_features(inputs.labels)
    x, y = (values - values.mean(0) for values in (labels[source[edges]], labels[target[edges]]))
    return float((x * y).sum() / (torch.linalg.norm(x) * torch.linalg.norm(y)).clamp(min=1e-12))


def list_full_batch_configs(
    statistics: DatasetStatistics, homophily: float | None, effort: Effort
) -> list[ModelConfig]:
    """Return the partial configs of `auto`, in order of priority."""
    is_homophilous = homophily is None or homophily >= MIN_HOMOPHILY_TO_SMOOTH
    if statistics.is_featureless:  # The MLP is then an embedding table over the neighbours' ids.
        labelled_gcn = ModelConfig(model="gcn", label_inputs=True)
        smoothing = [_GAT, _APPNP | ModelConfig(smoothing=4), labelled_gcn]
        configs = [_SAGE, ModelConfig(model="mlp"), *smoothing * is_homophilous, _RESIDUAL]
    elif not is_homophilous:
        may_overfit = statistics.is_high_dimensional or statistics.has_few_labels
        configs = [_FEED_FORWARD, _DEEP, _SAGE if may_overfit else _RESIDUAL_GCN]
    elif statistics.has_few_labels:
        gcn = _SMOOTHED_GCN | ModelConfig(hidden=128, consistency=2.0)
        configs = [_APPNP | _WIDTH_128, gcn, _GAT, _RESIDUAL]
    elif statistics.is_high_dimensional:
        deeper = _RESIDUAL | ModelConfig(depth=3, label_inputs=False)
        configs = [_RESIDUAL, _SAGE, deeper, _SMOOTHED_GCN]
    else:
        configs = [_FEED_FORWARD, _RESIDUAL_GCN, _DEEP, _SMOOTHED_GCN]
    if statistics.has_relations:
        configs.insert(0, _RESIDUAL | ModelConfig(model="relational"))
    if effort == "thorough":
        wider = [config | ModelConfig(hidden=2 * config.hidden) for config in configs[:2]]
        configs += [*wider, _FEED_FORWARD | _GAT]
    return configs


def list_sampled_configs(
    statistics: DatasetStatistics, overrides: ModelConfig, effort: Effort
) -> list[ModelConfig]:
    """Return the partial config of the requested model, or those of `auto`."""
    defaults = ModelConfig()
    if statistics.is_featureless:
        defaults = ModelConfig(structure=True, label_inputs=True)
        if not ((defaults | overrides).structure or (defaults | overrides).label_inputs):
            raise OptionError("Featureless sampled training needs --label-inputs or --structure.")
    if "model" in overrides:
        return [defaults | overrides]
    residual = _RESIDUAL | NO_LABEL_INPUTS
    configs = [_SAGE | _WIDTH_128, residual, ModelConfig(model="gcn", hidden=128)]
    if statistics.has_relations:
        configs.insert(0, residual | ModelConfig(model="relational"))
    if effort == "thorough":
        configs += [residual | ModelConfig(depth=3, label_inputs=True), _GAT]
    if len(overrides.fanout) > 1:
        overrides = ModelConfig(depth=len(overrides.fanout)) | overrides
    return [apply_overrides(defaults | config, overrides) for config in configs]


def resolve_config(config: ModelConfig, statistics: DatasetStatistics) -> ModelConfig:
    """Fill the unset fields of `config` with defaults chosen from `statistics`."""
    architecture = resolve_architecture(config, statistics.has_relations)
    is_plain = not (architecture.residual or statistics.is_featureless)
    may_overfit = statistics.has_few_labels and is_plain
    training = ModelConfig(
        label_inputs=False,
        consistency=0.0,
        dropout=(0.7 if may_overfit else 0.5) if statistics.is_high_dimensional else 0.2,
        # Scaling by 1 / label_count keeps the Gaussian prior on the weights constant.
        weight_decay=float(f"{min(0.14 / statistics.label_count, 1e-3):.0e}"),
        lr=0.005 if architecture.residual else 0.01,
    )
    return architecture | training | config


def apply_overrides(config: ModelConfig, overrides: ModelConfig) -> ModelConfig:
    """Merge `overrides` into `config`, and reset the fields that conflict with them."""
    config |= overrides
    if overrides.feed_forward:
        return ModelConfig(residual=True) | config
    if config.depth == 1 or ("residual" in overrides and not overrides.residual):
        return config | ModelConfig(residual=False, feed_forward=False) | overrides
    return config
