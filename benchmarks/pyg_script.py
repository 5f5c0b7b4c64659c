"""The PyG equivalent of `khop fit nodes`, using PyG's fastest graph format.

python -m benchmarks.pyg_script EDGES NODES OUT MODEL EPOCHS LR WEIGHT_DECAY WIDTH...

It does less than khop: no checks, no baselines, and no dropout on bag-of-words inputs.
"""

import sys

import pandas as pd
import torch
from torch.nn.functional import cross_entropy

from benchmarks.libraries import Edges
from benchmarks.libraries.pyg import build_graph, build_network

edge_file, node_file, output_path, model, epochs, lr, weight_decay, *widths = sys.argv[1:]
edges, nodes = pd.read_csv(edge_file), pd.read_csv(node_file, index_col="id")
source, target = (torch.tensor(nodes.index.get_indexer(edges[column])) for column in edges)
source, target = torch.cat([source, target]), torch.cat([target, source])
graph = build_graph(Edges(source, target, torch.zeros_like(source), len(nodes)), model)
x = torch.tensor(nodes.drop(columns=["label", "split"]).to_numpy("float32")).contiguous()
codes, classes = pd.factorize(nodes["label"], sort=True)
y = torch.tensor(codes)
train_mask, val_mask, test_mask = (
    torch.tensor(nodes["split"].eq(split).to_numpy()) for split in ("train", "val", "test")
)

torch.manual_seed(0)
network = build_network(model, [int(width) for width in widths])
optimizer = torch.optim.Adam(network.parameters(), float(lr), weight_decay=float(weight_decay))
best_accuracy = -1
for epoch in range(1, int(epochs) + 1):
    optimizer.zero_grad()
    cross_entropy(network.train()(graph, x)[train_mask], y[train_mask]).backward()
    optimizer.step()
    if epoch % 5 == 0 or epoch == int(epochs):  # khop validates at the same epochs.
        with torch.no_grad():
            logits = network.eval()(graph, x)
        accuracy = (logits.argmax(1) == y)[val_mask].float().mean()
        if accuracy > best_accuracy:
            best_accuracy, best_logits = accuracy, logits

predictions = pd.DataFrame(best_logits.softmax(1).numpy(), nodes.index, classes)
predictions.assign(predicted=predictions.idxmax(axis=1)).to_csv(output_path)
print(f"Test accuracy {(best_logits.argmax(1) == y)[test_mask].float().mean():.3f}")
