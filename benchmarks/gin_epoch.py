"""Time an epoch of one GIN with one library, in that library's environment. Prints a line of JSON.

python -m benchmarks.gin_epoch LIBRARY MOLECULES_FILE BATCH_SIZE...

Both libraries shuffle, batch, and train the network of `--model gin` with the same optimiser and
initial weights. Equal losses before training confirm that the networks are identical.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, dropout

WIDTH, DEPTH, DROPOUT, EPOCHS = 128, 3, 0.1, 3
# A function that takes a batch size and yields the pooled embeddings and labels of each batch.
BatchIteratorFactory = Callable[[int], Iterator[tuple[Tensor, Tensor]]]


def build_khop_model(data: dict[str, Tensor]) -> tuple[nn.Module, BatchIteratorFactory]:
    import khop

    atoms, bonds = data["atoms"], data["bonds"]
    widths, options = [atoms.shape[1], *[WIDTH] * DEPTH], {"norm": True, "residual": True}
    network = khop.nn.GNN("gin", widths, DROPOUT, edge_features=bonds.shape[1], **options)
    network.lead_out = None  # The head is applied to the pooled hidden vectors.
    packed = khop.graph.Packed(khop.Graph(*data["edge_index"], sizes=data["sizes"]))

    def iterate_batches(size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randperm(len(packed)).split(size):
            graph, nodes, edges = packed[rows]
            h = network.hidden(graph, atoms.index_select(0, nodes), bonds.index_select(0, edges))
            yield khop.ops.pool(graph, h), data["labels"][rows]

    return network, iterate_batches


def build_pyg_model(data: dict[str, Tensor]) -> tuple[nn.Module, BatchIteratorFactory]:
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GINEConv, global_add_pool
    from torch_geometric.utils import unbatch_edge_index

    atoms, bonds, sizes = data["atoms"], data["bonds"], data["sizes"]
    edge_index = unbatch_edge_index(data["edge_index"], torch.repeat_interleave(sizes), len(sizes))
    attributes = (
        atoms.split(sizes.tolist()),
        edge_index,
        bonds.split([index.shape[1] for index in edge_index]),
    )
    molecules = [Data(*fields) for fields in zip(*attributes, data["labels"][:, None], strict=True)]

    def create_layer() -> nn.Module:
        mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        return GINEConv(mlp, edge_dim=bonds.shape[1])

    input_projection = nn.Linear(atoms.shape[1], WIDTH)
    layers = nn.ModuleList(create_layer() for _ in range(DEPTH))
    norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(DEPTH + 1))
    network = nn.ModuleList([input_projection, layers, norms])

    def iterate_batches(size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in DataLoader(molecules, size, shuffle=True):
            h = dropout(input_projection(batch.x).relu_(), DROPOUT, network.training)
            for conv, norm in zip(layers, norms, strict=False):
                update = conv(norm(h), batch.edge_index, batch.edge_attr).relu_()
                h = h + dropout(update, DROPOUT, network.training)
            yield global_add_pool(norms[-1](h), batch.batch, batch.num_graphs), batch.y

    return network, iterate_batches


def main(library: str, path: str, *batch_sizes: str) -> None:
    data = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    network, iterate_batches = {"khop": build_khop_model, "pyg": build_pyg_model}[library](data)
    head = nn.Linear(WIDTH, data["labels"].shape[1])
    parameters = [*head.parameters(), *network.parameters()]
    torch.manual_seed(0)
    for parameter in parameters:
        nn.init.uniform_(parameter, -0.1, 0.1)
    optimizer = torch.optim.Adam(parameters, fused=True)

    def compute_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(head(embeddings), labels.clamp(min=0), labels >= 0)

    def time_epoch(size: int) -> float:
        start = time.perf_counter()
        for batch in iterate_batches(size):
            optimizer.zero_grad()
            compute_loss(*batch).backward()
            optimizer.step()
        return time.perf_counter() - start

    network.eval()
    with torch.no_grad():
        initial_loss = float(compute_loss(*next(iterate_batches(len(data["sizes"])))))
    network.train()
    time_epoch(int(batch_sizes[0]))  # Warm-up.
    seconds = [
        statistics.median(time_epoch(int(size)) for _ in range(EPOCHS)) for size in batch_sizes
    ]
    print(json.dumps({"seconds": seconds, "initial_loss": initial_loss}))


if __name__ == "__main__":
    main(*sys.argv[1:])
