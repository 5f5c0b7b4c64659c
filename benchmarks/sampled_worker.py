"""Print the seconds of one sampling task with one library, in that library's environment.

python -m benchmarks.sampled_worker LIBRARY TASK DIRECTORY

DIRECTORY holds a CSR graph, features and labels. TASK is `sample` (seconds per batch, with the
library's best number of workers), `epoch`, `layerwise` or `full_graph` (exact inference).
"""

import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy, dropout

FANOUT, BATCH_SIZE, NUM_TRAIN_NODES, HIDDEN, DROPOUT = [15, 10, 5], 1024, 196_615, 256, 0.5
INFERENCE_CHUNK_SIZE = 16_384


class KhopRunner:
    """Runs khop on an `Adjacency`, which is the graph format of a store."""

    def __init__(self, indptr, indices, widths):
        import khop
        from khop.kernels.cpu.csr import CSRArrays
        from khop.kernels.cpu.locality import compute_cluster_order
        from khop.sampling.adjacency import Adjacency

        nodes = np.arange(len(indptr) - 1, dtype=np.int32)
        # Computing the node order is included in the time, although a store caches it.
        node_order = partial(compute_cluster_order, CSRArrays(nodes, indptr, indices))
        self.graph = Adjacency(
            indptr, indices, np.zeros(len(nodes), bool), get_node_order=node_order
        )
        self.network = khop.nn.GNN("sage", widths, DROPOUT)

    def create_loader(self, seeds, workers):
        from khop.sampling.neighbor_sampler import NeighborSampler
        from khop.sampling.prefetch import prefetch_map

        sampler = NeighborSampler([self.graph], FANOUT)

        class Loader:
            def __iter__(self):
                seed_batches = seeds[torch.randperm(len(seeds))].split(BATCH_SIZE)
                return prefetch_map(
                    lambda batch: sampler(batch.numpy(), int(batch[0])), seed_batches, workers
                )

        return Loader()

    def forward(self, batch, x):
        return self.network(batch.blocks, batch.take(x)), batch.seeds

    def infer_layerwise(self, x):
        from khop.sampling.layerwise import run_layerwise

        return run_layerwise(self.network, [self.graph], x, None, None)


class ReferenceRunner:
    def activate(self, index, h):
        is_last = index == len(self.network) - 1
        return h if is_last else dropout(h.relu_(), DROPOUT, self.network.training)

    def infer_layerwise(self, h):
        for index, layer in enumerate(self.network):
            out = torch.empty(len(h), self.widths[index + 1])
            for nodes, result in self.apply_layer(layer, h):
                out[nodes] = self.activate(index, result)
            h = out
        return h


class DGLRunner(ReferenceRunner):
    """Runs DGL with int32 indices and the unfused sampler.

    The fused sampler crashes on int32 indices, and is no faster with int64 indices.
    """

    def __init__(self, indptr, indices, widths):
        import dgl

        edge_ids = torch.arange(len(indices), dtype=torch.int32)
        arrays = torch.from_numpy(indptr).int(), torch.from_numpy(indices), edge_ids
        self.graph, self.widths = dgl.graph(("csc", arrays)), widths
        self.dataloading = dgl.dataloading
        layers = (dgl.nn.SAGEConv(*pair, "mean") for pair in pairwise(widths))
        self.network = torch.nn.ModuleList(layers)

    def create_loader(self, seeds, workers):
        sampler = self.dataloading.NeighborSampler(FANOUT[::-1], fused=False)
        settings = {"batch_size": BATCH_SIZE, "shuffle": True, "persistent_workers": workers > 0}
        return self.dataloading.DataLoader(
            self.graph, seeds.int(), sampler, num_workers=workers, **settings
        )

    def forward(self, batch, x):
        nodes, seeds, blocks = batch
        h = x.index_select(0, nodes)
        for index, (layer, block) in enumerate(zip(self.network, blocks, strict=True)):
            h = self.activate(index, layer(block, h))
        return h, seeds

    def apply_layer(self, layer, h):
        sampler = self.dataloading.MultiLayerFullNeighborSampler(1, fused=False)
        for nodes in torch.arange(len(h)).int().split(INFERENCE_CHUNK_SIZE):
            sources, _, (block,) = sampler.sample(self.graph, nodes)
            yield nodes.long(), layer(block, h.index_select(0, sources))

    def infer_full_graph(self, h):
        for index, layer in enumerate(self.network):
            h = self.activate(index, layer(self.graph, h))
        return h


class PyGRunner(ReferenceRunner):
    """Runs PyG with pyg-lib's sampler, a sparse adjacency and per-layer trimming."""

    def __init__(self, indptr, indices, widths):
        from torch_geometric.data import Data
        from torch_geometric.nn import SAGEConv
        from torch_sparse import SparseTensor

        num_nodes = len(indptr) - 1
        csr = {"rowptr": torch.from_numpy(indptr), "col": torch.from_numpy(indices).long()}
        self.adjacency = SparseTensor(
            **csr, sparse_sizes=(num_nodes, num_nodes), is_sorted=True, trust_data=True
        )
        self.data, self.widths = Data(adj_t=self.adjacency, num_nodes=num_nodes), widths
        self.network = torch.nn.ModuleList(SAGEConv(*pair) for pair in pairwise(widths))

    def create_loader(self, seeds, workers):
        from torch_geometric.loader import NeighborLoader

        settings = {"batch_size": BATCH_SIZE, "shuffle": True, "persistent_workers": workers > 0}
        return NeighborLoader(self.data, FANOUT, seeds, num_workers=workers, **settings)

    def forward(self, batch, x):
        h, sizes = x.index_select(0, batch.n_id), np.cumsum(batch.num_sampled_nodes).tolist()
        for index, layer in enumerate(self.network):
            num_targets = sizes[-2 - index]
            block = batch.adj_t.narrow(0, 0, num_targets).sparse_resize((num_targets, len(h)))
            h = self.activate(index, layer((h, h[:num_targets]), block))
        return h, batch.n_id[: len(h)]

    def apply_layer(self, layer, h):
        for start in range(0, len(h), INFERENCE_CHUNK_SIZE):
            nodes = slice(start, min(start + INFERENCE_CHUNK_SIZE, len(h)))
            yield nodes, layer((h, h[nodes]), self.adjacency[nodes])


def time_call(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(library, task, directory):
    indptr, indices, x, y = (
        np.load(Path(directory, f"{name}.npy")) for name in ("indptr", "indices", "x", "y")
    )
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    widths = [x.shape[1], HIDDEN, HIDDEN, int(y.max()) + 1]
    runner_class = {"khop": KhopRunner, "dgl": DGLRunner, "pyg-lib": PyGRunner}[library]
    runner = runner_class(indptr, indices, widths)
    del indptr, indices
    seeds = torch.randperm(len(x))[:NUM_TRAIN_NODES]
    optimizer = torch.optim.Adam(runner.network.parameters())

    def consume_batches(batches):
        for _ in batches:
            pass

    def train_epoch(batches):
        for batch in batches:
            optimizer.zero_grad()
            scores, nodes = runner.forward(batch, x)
            cross_entropy(scores, y[nodes]).backward()
            optimizer.step()

    if task == "sample":
        loaders = [runner.create_loader(seeds[: 64 * BATCH_SIZE], workers) for workers in (0, 2)]
        return (
            min(time_call(lambda loader=loader: consume_batches(loader)) for loader in loaders * 2)
            / 64
        )
    train_epoch(runner.create_loader(seeds[: 2 * BATCH_SIZE], 0))  # Warm-up.
    if task == "epoch":
        batches = runner.create_loader(seeds, int(library == "khop"))
        return time_call(lambda: train_epoch(batches))
    runner.network.eval()
    with torch.no_grad():
        return time_call(lambda: getattr(runner, f"infer_{task}")(x))


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
