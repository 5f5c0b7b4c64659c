"""The training objective for links: a sampled softmax loss with shared negatives."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from khop import ops
from khop.graph.devices import to_device
from khop.models.config import ModelConfig
from khop.models.links.history import LinkHistory
from khop.models.links.network import LightGCN, LinkNetwork
from khop.models.links.scorers import LinkScorer, WeightedSumScorer
from khop.ops.index_select import gather_rows
from khop.tasks.links.evaluator import LinkEvaluator
from khop.training import Objective

INITIAL_STD = 0.1
LINKS_PER_GROUP = 512
MIN_SAMPLING_WEIGHT = 0.05  # So that a link of weight 0 is still sampled.


class LinkObjective(Objective):
    """Links are sampled in proportion to their weights, and negatives uniformly.

    With times, a batch holds consecutive links and uses in-batch negatives. The network then
    learns the residual of `popularity_offset`, the recent popularity.
    """

    network: LinkNetwork

    def __init__(
        self,
        config: ModelConfig,
        history: LinkHistory,
        val: LinkEvaluator,
        popularity_offset: LinkScorer | None = None,
        shard: slice = slice(None),
    ) -> None:
        self.config, self.history, self.val = config, history, val
        self._popularity_offset, self._shard = popularity_offset, shard
        self.network = LinkNetwork(config, *LinkNetwork.get_shape(config, history))
        if isinstance(encoder := self.network.encoder, LightGCN):
            encoder.table.data.normal_(std=INITIAL_STD)
            encoder.seen[:] = torch.from_numpy(history.has_link)
        else:
            history.get_loader(config).fit_scaler(encoder)
        links, targets = history.supervision_edges, history.space.targets
        self._links, self._weights = torch.from_numpy(links), None
        if history.is_weighted:
            weights = history.weighted_adjacency[links[0], links[2]]
            self._weights = torch.from_numpy(weights.clip(MIN_SAMPLING_WEIGHT)).double()
        candidates = np.flatnonzero(history.has_link[targets]) + targets.start
        self._candidates = torch.from_numpy(candidates)

    def losses(self) -> Iterator[Tensor]:
        link_count = self._links.shape[1]
        order = torch.arange(link_count) if self._weights is None else _resample(self._weights)
        order = order if self._popularity_offset else order[torch.randperm(link_count)]
        batches = order.tensor_split(-(-link_count // self.config.batch_size))
        for index in torch.randperm(len(batches)).tolist():
            yield self._compute_loss(self._links[:, batches[index]])

    def _compute_loss(self, links: Tensor) -> Tensor:
        network, config, device = self.network, self.config, self.history.device
        candidates = links[2] if self._popularity_offset else self._candidates
        group_size = min(config.negatives, len(candidates))
        # Several groups of negatives spread the gradient over more nodes than one would.
        num_groups = min(len(candidates) // group_size, -(-links.shape[1] // LINKS_PER_GROUP))
        negatives = candidates[torch.randperm(len(candidates))[: num_groups * group_size]]
        negative_index = np.full(self.history.space.num_nodes, -1)
        negative_index[negatives.numpy()] = np.arange(len(negatives))

        head, relation, tail = links[:, self._shard]
        z = self._embed(torch.cat([head, tail, negatives]), links[::2])
        z_head, z_tail, z_negative = z.split([len(head), len(tail), len(negatives)])
        queries = network.decode(z_head, relation)
        excluded = to_device(torch.from_numpy(negative_index)[torch.stack([head, tail], 1)], device)
        z_negative = z_negative.unflatten(0, (num_groups, group_size))
        scale = len(candidates) / group_size
        loss = ops.contrast(queries, (queries * z_tail).sum(1), z_negative, excluded, scale)
        if config.penalty:  # N3 regularization (Lacroix et al., 2018).
            decoder = network.decoder
            z_relation = [w[to_device(relation % len(w), device)] for w in decoder.parameters()]
            penalty = sum(map(decoder.compute_n3_penalty, [z_head, z_tail, *z_relation]))
            loss = loss + config.penalty * penalty / max(len(head), 1)
        return loss * (len(head) / links.shape[1])

    def _embed(self, nodes: Tensor, target_edges: Tensor) -> Tensor:
        """Embed `nodes`. A sampled encoder excludes `target_edges` from its subgraph."""
        network, config = self.network, self.config
        if not config.fanout:
            return gather_rows(network(self.history), nodes, normalize=bool(config.temperature))
        loader, seed = self.history.sampled_loader, int(torch.randint(2**62, ()))
        subgraph = loader.sample(config, nodes.numpy(), seed, target_edges.numpy())
        batch = loader.collate(network.encoder, subgraph)
        return network.normalize(network.encoder.forward_batch(batch))

    def validate(self) -> tuple[float, ...]:
        scorer, offset = self.network.create_scorer(self.history), self._popularity_offset
        if not scorer.z.isfinite().all():
            return (np.nan,)
        total = WeightedSumScorer([scorer, offset], [1, 1]) if offset else scorer
        return self.val.compute_validation_score(total)


def _resample(weights: Tensor) -> Tensor:
    """Draw len(weights) sorted indices in proportion to `weights`, by systematic resampling."""
    cumulative, size = weights.cumsum(0), len(weights)
    quantiles = (torch.arange(size, dtype=weights.dtype) + torch.rand(())) * (cumulative[-1] / size)
    return torch.searchsorted(cumulative, quantiles).clamp_(max=size - 1)
