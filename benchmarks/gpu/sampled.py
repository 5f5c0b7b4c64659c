"""Time SAGE with neighbour sampling on a generated graph the size of ogbn-products."""

import hashlib
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.measure import format_time
from benchmarks.sampled_worker import BATCH_SIZE, DROPOUT, FANOUT, HIDDEN, NUM_TRAIN_NODES
from khop import Graph, nn
from khop.sampling import FeatureCache, NeighborLoader

NUM_NODES, NUM_PAIRS, NUM_FEATURES, NUM_CLASSES = 2_449_029, 61_859_140, 100, 47
EPOCHS, CACHED_FRACTION = 3, 0.2
HEADER = ["Sampler", "Features", "First epoch", "Later epochs", "Hash of the weights"]


def generate_graph() -> Graph:
    """Return an undirected graph with log-normal degrees and no communities."""
    cumulative_weights = torch.randn(NUM_NODES).double().exp().cumsum(0).cuda()
    samples = torch.rand(2, NUM_PAIRS, dtype=torch.float64, device="cuda") * cumulative_weights[-1]
    pairs = torch.searchsorted(cumulative_weights[:-1], samples, out_int32=True)
    target, order = pairs.flatten().sort(stable=True)
    return Graph(pairs.flip(0).flatten()[order], target, num_nodes=NUM_NODES)


def measure_epochs() -> Iterator[list[str]]:
    torch.manual_seed(0)
    graph, seeds = generate_graph(), torch.randperm(NUM_NODES)[:NUM_TRAIN_NODES]
    x = torch.randn(NUM_NODES, NUM_FEATURES, device="cuda")
    y = torch.randint(NUM_CLASSES, (NUM_NODES,), device="cuda")
    loader = NeighborLoader(graph, seeds, FANOUT, BATCH_SIZE, seed=0, device="cuda")
    for _ in range(2):  # Equal hashes show that training is deterministic.
        yield ["GPU", "On the GPU", *_measure_training(loader, x, y)]
    cache = FeatureCache(graph, x.cpu(), "cuda", int(CACHED_FRACTION * NUM_NODES))
    yield ["GPU", f"Pinned, {CACHED_FRACTION:.0%} cached", *_measure_training(loader, cache, y)]
    loader = NeighborLoader(graph, seeds, FANOUT, BATCH_SIZE, seed=0, workers=4)
    yield ["CPU, 4 threads", "On the GPU", *_measure_training(loader, x, y, epochs=2)[:2], "-"]


def _measure_training(
    loader: NeighborLoader, x: Tensor | FeatureCache, y: Tensor, epochs: int = EPOCHS
) -> list[str]:
    torch.manual_seed(0)
    network = nn.GNN("sage", [NUM_FEATURES, HIDDEN, HIDDEN, NUM_CLASSES], DROPOUT).cuda()
    optimizer, loader.epoch, times = torch.optim.Adam(network.parameters()), 0, []
    for _ in range(epochs):
        start = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            cross_entropy(network(batch.blocks, batch.take(x)), y[batch.seeds]).backward()
            optimizer.step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    weights = torch.nn.utils.parameters_to_vector(network.parameters()).numpy(force=True)
    digest = hashlib.sha256(weights.tobytes()).hexdigest()[:8]
    return [format_time(times[0]), format_time(sum(times[1:]) / (epochs - 1)), digest]
