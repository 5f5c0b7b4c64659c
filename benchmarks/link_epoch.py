"""Print the seconds of one training epoch: python -m benchmarks.link_epoch LIBRARY FILE BATCH DIM

FILE holds an array of shape [3, num_links], whose rows are source, relation and target.
"""

import sys
import time
from itertools import count

import numpy as np
import torch

NUM_LAYERS = 3


def build_pyg_epoch(links, batch_size, dim):
    """Return an epoch of PyG's LightGCN example: a CSR adjacency, and BPR with one negative."""
    from torch_geometric.nn import LightGCN
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import to_torch_csr_tensor

    num_users, edges = int(links[0].max()) + 1, links[::2].clone()
    edges[1] += num_users
    num_nodes = int(edges.max()) + 1
    adjacency = to_torch_csr_tensor(torch.cat([edges, edges.flip(0)], 1), size=num_nodes)
    adjacency = gcn_norm(adjacency, add_self_loops=False)[0]  # Normalise once for all layers.
    model = LightGCN(num_nodes, dim, NUM_LAYERS, normalize=False)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run_epoch():
        for rows in torch.randperm(edges.shape[1]).split(batch_size):
            negatives = torch.stack(
                [edges[0, rows], torch.randint(num_users, num_nodes, rows.shape)]
            )
            pairs = torch.cat([edges[:, rows], negatives], 1)
            optimizer.zero_grad()
            positive_scores, negative_scores = model(adjacency, pairs).chunk(2)
            model.recommendation_loss(
                positive_scores, negative_scores, node_id=pairs.unique()
            ).backward()
            optimizer.step()

    return run_epoch


def build_pykeen_epoch(links, batch_size, dim):
    """Return an epoch of ComplEx with inverse relations and a softmax loss over all nodes."""
    from pykeen.models import ComplEx
    from pykeen.training import LCWATrainingLoop
    from pykeen.triples import CoreTriplesFactory

    num_nodes, num_relations = int(links[::2].max()) + 1, int(links[1].max()) + 1
    triples = CoreTriplesFactory(links.T, num_nodes, num_relations, create_inverse_triples=True)
    settings = {"embedding_dim": dim // 2, "loss": "crossentropy", "random_seed": 0}
    model = ComplEx(triples_factory=triples, **settings)
    loop = LCWATrainingLoop(
        model=model, triples_factory=triples, automatic_memory_optimization=False
    )
    epoch_numbers = count(1)

    def run_epoch():
        epoch = next(epoch_numbers)
        sizes = {"num_epochs": epoch, "batch_size": batch_size}
        loop.train(triples_factory=triples, **sizes, continue_training=epoch > 1, use_tqdm=False)

    return run_epoch


def build_khop_epoch(links, batch_size, dim):
    """Return an epoch of the training loop of `khop fit links`, without validation."""
    import polars as pl

    from khop import read
    from khop.data.loading import fit_link_dataset
    from khop.models.links.history import LinkHistory
    from khop.models.node_vocabulary import NodeVocabulary
    from khop.options.links import LinkOptions
    from khop.tasks.links.objective import LinkObjective
    from khop.tasks.links.search_space import list_configs
    from khop.training import Trainer
    from khop.training.context import Context

    edges = pl.DataFrame(links.numpy().T, ["head", "relation", "tail"], orient="row")
    settings = {"model": "lightgcn", "depth": NUM_LAYERS, "bipartite": True}
    if links[1].any():
        settings = {"model": "lookup", "relation": "relation", "negatives": 10**9}
    options = LinkOptions(**settings, dim=dim, batch_size=batch_size)
    graph, context = fit_link_dataset(read(edges), options).graph, Context()
    vocabulary = NodeVocabulary.from_graph(graph.to_homogeneous(padding=1))
    history = LinkHistory.from_graph(graph, vocabulary, context.device)
    (config,) = list_configs(history, options, context)
    objective = LinkObjective(config, history, val=None)
    objective.validate = lambda: (0.0,)
    trainer = Trainer(lambda: objective, lr=0.01, weight_decay=0, seed=0, validation_interval=1)
    return lambda: trainer.train(1)


if __name__ == "__main__":
    library, file, *sizes = sys.argv[1:]
    builders = {"khop": build_khop_epoch, "pyg": build_pyg_epoch, "pykeen": build_pykeen_epoch}
    run_epoch = builders[library](torch.from_numpy(np.load(file)), *map(int, sizes))
    seconds = []
    while len(seconds) < 9 and sum(seconds) < 15:
        start = time.perf_counter()
        run_epoch()
        seconds.append(time.perf_counter() - start)
    print(min(seconds))
