"""Model and training options. The fields' docstrings are the command's help texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from khop.options.values import number_field

Effort = Literal["quick", "standard", "thorough"]
ClassificationMetric = Literal[
    "accuracy", "macro_f1", "micro_f1", "roc_auc", "average_precision", "log_loss"
]
Metric = Literal[ClassificationMetric, "rmse", "mae", "r2"]


@dataclass(kw_only=True)
class LayerOptions:
    """An unset option takes its value from the model's default configuration."""

    model: str = "auto"
    """The layer type, such as gcn, sage, gat, gin or transformer. `auto` selects on validation
    data; `mlp` uses no message passing."""
    hidden: int | None = number_field(1, 16_385)
    """Number of hidden channels."""
    depth: int | None = number_field(1, 257)
    """Number of message passing layers, which equals the number of hops."""
    heads: int | None = number_field(1, 257)
    """Number of attention heads, among which the hidden channels are divided."""
    residual: bool | None = None
    """Use residual blocks with layer normalization."""
    feed_forward: bool | None = None
    """Add a linear layer after each message passing layer's activation."""
    structure: bool | None = None
    """Add each node's degree and, in full-batch training, its PageRank to its features."""
    dropout: float | None = number_field(0, 1)
    """Dropout probability."""
    weight_decay: float | None = number_field(0)
    """Weight of the L2 penalty."""
    lr: float | None = number_field(1e-9, 1000)
    """Adam's learning rate."""
    epochs: int | None = number_field(1)
    """Number of epochs; the best state is kept. Default: set by --effort and early stopping."""


@dataclass(kw_only=True)
class NetworkOptions(LayerOptions):
    smoothing: int | None = number_field(0, 257)
    """Steps of personalized PageRank propagation applied to the outputs, as in APPNP."""


@dataclass(kw_only=True)
class SamplingOptions:
    """Setting any field enables neighbour sampling. So does a store, or insufficient memory."""

    fanout: Sequence[int | str] | None = None
    """Maximum number of sampled neighbours per node and hop, as in 15,10,5; -1 takes all."""
    batch_size: int | None = number_field(1)
    """Seed nodes per mini-batch, summed over all ranks."""
    steps: int | None = number_field(1)
    """Number of mini-batches to train on, instead of --epochs."""


@dataclass(kw_only=True)
class MetricOptions:
    metric: Metric | None = None
    """The validation metric for model selection. Default: roc_auc for binary classification,
    accuracy for multiclass, average_precision for multi-label and rmse for regression."""


@dataclass(kw_only=True)
class ModelOptions(SamplingOptions, NetworkOptions):
    """Options of supervised node networks."""

    label_inputs: bool | None = None
    """Use other nodes' training labels as input features."""
    consistency: float | None = number_field(0)
    """Weight of the consistency loss between each node's prediction and its sharpened version."""


@dataclass(kw_only=True)
class ProcessOptions:
    """Options of the current process, which are not saved with the model."""

    threads: int | None = number_field(1, 1025)
    """Number of CPU threads. Default: PyTorch's, limited by the container's CPU quota."""
    device: str | None = None
    """The PyTorch device, such as cpu, cuda, cuda:1 or mps. Default: cuda if available, except for
    small tables."""
    quiet: bool = False
    """Print no progress, notes or summary."""


@dataclass(kw_only=True)
class RunOptions(ProcessOptions):
    effort: Effort = "standard"
    """The training budget. It counts operations, not seconds, so results are reproducible."""
    seed: int = number_field(0, 2**32, default=0)
    """Random seed of the split and of training."""
