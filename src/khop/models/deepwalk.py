"""DeepWalk (Perozzi et al., 2014) and node2vec: embeddings trained by skip-gram on walks."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from khop import ops
from khop.errors import DivergenceError
from khop.graph import Graph
from khop.kernels.cpu.skipgram import SkipGram
from khop.models.config import ModelConfig
from khop.sampling import Walker

NODES_PER_WALK = 256  # Graph nodes per walk in a batch. Few updates then share a node.
MAX_BATCH_POSITIONS = 2048
BATCHES_PER_CHUNK = 64
NOISE_TABLE_ENTRIES_PER_NODE = 16
INITIAL_NORM = 0.2  # Smaller initial vectors, as in word2vec, need many more walks.


def fit_deepwalk(
    graph: Graph, config: ModelConfig, dim: int, seed: int, on_progress: Callable[[float], None]
) -> Tensor:
    """Return the [nodes, dim] embeddings. A node with no edge to another node gets zeros."""
    rng, num_nodes = np.random.default_rng(seed), graph.num_nodes
    initial = (rng.random((num_nodes, dim), np.float32) - 0.5) * (INITIAL_NORM * (12 / dim) ** 0.5)
    model, noise, walk_count = SkipGram(initial, config.window), _create_noise_table(graph), 0
    for walks in _iterate_walks(graph, config, rng):
        negatives = noise[rng.integers(len(noise), size=(*walks.shape, config.negatives))]
        lr = config.lr * (1 - walk_count / (config.walks * num_nodes))
        model.train_step(walks, negatives, lr, int(rng.integers(2**62)))
        walk_count += len(walks)
        on_progress(len(walks))
    table = torch.from_numpy(model.table[:num_nodes].copy())
    if not table.isfinite().all():
        raise DivergenceError
    source, target = graph.source, graph.target
    degree = torch.cat([source, target])[(source != target).repeat(2)].bincount(minlength=num_nodes)
    return table * (degree > 0)[:, None]


def _iterate_walks(
    graph: Graph, config: ModelConfig, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches of walks. Each epoch starts one walk at every node."""
    walker = Walker(graph, config.p, config.q)
    batch_size = min(graph.num_nodes // NODES_PER_WALK, MAX_BATCH_POSITIONS // config.length) or 1
    for _ in range(config.walks):
        order = torch.from_numpy(rng.permutation(graph.num_nodes))
        for starts in order.split(batch_size * BATCHES_PER_CHUNK):
            walks = walker(starts, config.length, int(rng.integers(2**62)))
            yield from (batch.numpy() for batch in walks.split(batch_size))


def _create_noise_table(graph: Graph) -> np.ndarray:
    """Create the negative sampling table, with node frequency ∝ weighted in-degree^0.75."""
    cumulative = ops.aggregate(graph, torch.ones(graph.num_nodes)).double().pow(0.75).cumsum(0)
    size = NOISE_TABLE_ENTRIES_PER_NODE * graph.num_nodes
    quantiles = (np.arange(size) + 0.5) / size * float(cumulative[-1])
    return cumulative.numpy().searchsorted(quantiles).astype(np.int32)
