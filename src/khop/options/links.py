"""The options of `khop fit links` and `LinkPredictor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from khop.options.tables import LinkColumnOptions
from khop.options.training import NetworkOptions, RunOptions
from khop.options.values import number_field

LinkMetric = Literal[
    "mrr", "hits@1", "hits@3", "hits@10", "recall@10", "recall@20", "ndcg@10", "ndcg@20", "roc_auc"
]


@dataclass(kw_only=True)
class LinkModelOptions(NetworkOptions):
    """An encoder computes node embeddings, and a decoder scores pairs of them."""

    model: str = "auto"
    """The encoder: `lookup` is an embedding table, `lightgcn` propagates one over the graph, and
    layers such as gcn or sage use the node features. `auto` selects on validation data."""
    decoder: Literal["dot", "distmult", "complex"] | None = None
    """The scoring function for two embeddings. Only `complex` is asymmetric."""
    dim: int | None = number_field(1, 4097)
    """Embedding dimension."""
    temperature: float | None = number_field(0, 100)
    """If above 0, embeddings are L2-normalized and scores are divided by this value."""
    penalty: float | None = number_field(0)
    """Weight of the N3 regularizer on each link's embeddings."""
    negatives: int | None = number_field(1)
    """Negative samples, shared by the links of a mini-batch."""
    batch_size: int | None = number_field(1)
    """Links per mini-batch."""
    fanout: Sequence[int | str] | None = None
    """Maximum number of sampled neighbours per hop in training, as in 15,10; -1 takes all."""


@dataclass(kw_only=True)
class LinkOptions(RunOptions, LinkModelOptions, LinkColumnOptions):
    metric: LinkMetric | None = None
    """The validation metric for model selection. Default: recall@20 with --bipartite, else mrr."""
