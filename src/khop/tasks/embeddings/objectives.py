"""The unsupervised GraphSAGE loss (Hamilton et al., 2017): nodes that co-occur on a short random
walk are positive pairs, and random nodes are negatives."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from khop import ops
from khop.graph.devices import to_device
from khop.model_selection.sampling import MiniBatchSchedule
from khop.models.config import ModelConfig
from khop.models.loaders import NodeLoader, Subgraph
from khop.models.node_network import NodeNetwork
from khop.ops.index_select import gather_rows
from khop.sampling import Walker
from khop.training import Objective
from khop.training.distributed import ProcessGroup

LOGIT_SCALE = 3.0  # P(u, v) = σ(LOGIT_SCALE × zᵤ · zᵥ), for unit vectors.
NUM_SHARED_NEGATIVES = 128


class WalkObjective(Objective):
    network: NodeNetwork

    def __init__(self, config: ModelConfig, loader: NodeLoader, dim: int) -> None:
        self.config, self.loader = config, loader
        self.network = NodeNetwork(config, loader.get_input_shape(config), dim)
        loader.fit_scaler(self.network)

    def _compute_loss(
        self, z: Tensor, positives: Tensor, negatives: Tensor, has_pair: Tensor
    ) -> Tensor:
        mask = to_device(has_pair, z.device)
        positive_loss = softplus(-LOGIT_SCALE * (z * positives).sum(1)) * mask
        negative_loss = softplus(LOGIT_SCALE * ops.linear(z, negatives)).sum() / len(negatives)
        return positive_loss.sum() + self.config.negatives * negative_loss


class FullBatchWalkObjective(WalkObjective):
    def __init__(self, config: ModelConfig, loader: NodeLoader, dim: int) -> None:
        super().__init__(config, loader, dim)
        self._walker = Walker(loader.directions[0], config.p, config.q)
        self._nodes = torch.arange(loader.num_nodes)

    def losses(self) -> Iterator[Tensor]:
        z = gather_rows(self.loader.predict(self.network), self._nodes, normalize=True)
        window = self.config.window
        walks = self._walker(self._nodes, 1 + window, int(torch.randint(2**62, ())))
        paired = walks.gather(1, 1 + torch.randint(window, (len(z), 1)))[:, 0].long()
        indices = torch.cat([paired.clamp(min=0), torch.randint(len(z), (NUM_SHARED_NEGATIVES,))])
        positives, negatives = gather_rows(z, indices).split([len(z), NUM_SHARED_NEGATIVES])
        yield self._compute_loss(z, positives, negatives, paired >= 0) / len(z)


class SampledWalkObjective(WalkObjective):
    """The walk loss on sampled subgraphs. `state` is the index of the next round."""

    state = 0

    def __init__(
        self,
        config: ModelConfig,
        loader: NodeLoader,
        dim: int,
        schedule: MiniBatchSchedule,
        process_group: ProcessGroup,
    ) -> None:
        super().__init__(config, loader, dim)
        self._schedule, self._shard = schedule, process_group.shard

    def losses(self) -> Iterator[Tensor]:
        batches = self._schedule.iterate_round(self.state, self._sample)
        self.state += 1
        for rows, (subgraph, has_pair) in batches:
            z = normalize(self.network.forward_batch(self.loader.collate(self.network, subgraph)))
            z, positives, negatives = z.split([len(has_pair), len(has_pair), NUM_SHARED_NEGATIVES])
            yield self._compute_loss(z, positives, negatives, has_pair) / len(rows)

    def _sample(self, rows: np.ndarray, seed: int) -> tuple[Subgraph, Tensor]:
        """Sample a subgraph whose seeds are `rows`, their walks' last nodes, and the negatives."""
        rng, paired, outgoing = np.random.default_rng(seed), rows.copy(), self.loader.directions[-1]
        lengths = rng.integers(self.config.window, size=len(rows))
        for step in range(self.config.window):
            active = np.flatnonzero(lengths >= step)
            paired[active] = outgoing.sample_neighbor(paired[active], int(rng.integers(2**62)))
        negatives = rng.integers(self.loader.num_nodes, size=NUM_SHARED_NEGATIVES)
        rows, paired = rows[self._shard], paired[self._shard]
        subgraph = self.loader.sample(self.config, np.concatenate([rows, paired, negatives]), seed)
        return subgraph, torch.from_numpy(rows != paired)
