"""The benchmark steps in pandas and PyG, each in its fastest configuration.

They do less than khop: no checks, baselines, intervals, checkpoints or report.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import nn
from torch.nn.functional import cross_entropy, dropout, normalize, softplus
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.loader import DataLoader
from torch_geometric.utils import k_hop_subgraph, unbatch_edge_index

from benchmarks.end_to_end import inputs
from benchmarks.end_to_end.inputs import InputFiles
from benchmarks.libraries import Edges
from benchmarks.libraries.pyg import build_graph
from benchmarks.libraries.shared import create_mlp

SCORE_CHUNK_SIZE, MAX_SCORES = 1 << 23, 2e9  # MAX_SCORES is khop's limit per held-out split.


def read_csv(path):
    return pd.read_csv(path, engine="pyarrow")


def to_symmetric_csr(edge_index, size):
    """Return the symmetric adjacency matrix of `edge_index` in CSR format, without duplicates."""
    rows, columns = np.hstack([edge_index, edge_index[::-1]]).astype(np.int32)
    return coo_array((np.ones(len(rows), bool), (rows, columns)), (size, size)).tocsr()


def to_normalised_adjacency(matrix):
    target, source = (torch.tensor(index, dtype=torch.int64) for index in matrix.tocoo().coords)
    return build_graph(Edges(source, target, torch.zeros_like(source), matrix.shape[0]), "gcn")


def train_network(network, epochs, iterate_losses, validate=lambda: None, validate_every=5):
    optimizer = torch.optim.Adam(network.parameters(), 0.01, fused=True)
    for epoch in range(1, epochs + 1):
        network.train()
        for loss in iterate_losses():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % validate_every == 0:
            with torch.no_grad():
                network.eval()
                validate()
    return network.eval()


class Steps:
    def __init__(self, files: InputFiles, directory: Path) -> None:
        self.files, self.directory = files, directory

    def _read_edges(self, ids=None):
        edges = read_csv(self.files.edges)
        codes, unique_ids = pd.factorize(pd.concat([edges["source"], edges["target"]]))
        codes = codes if ids is None else ids.get_indexer(unique_ids)[codes]
        return edges, codes.reshape(2, -1), unique_ids

    def read(self):
        nodes = read_csv(self.files.nodes).set_index("id")
        x = nodes.drop(columns=["label", "split"]).to_numpy("float32")
        x = torch.from_numpy(np.ascontiguousarray((x - x.mean(0)) / x.std(0)))
        return nodes, to_symmetric_csr(self._read_edges(nodes.index)[1], len(nodes)), x

    def inspect(self):
        nodes, matrix, _ = self.read()
        labels, (rows, columns) = pd.factorize(nodes["label"])[0], matrix.tocoo().coords
        degrees = pd.Series(np.diff(matrix.indptr)).describe()
        homophily = (labels[rows] == labels[columns]).mean()
        return (
            degrees,
            homophily,
            connected_components(matrix)[0],
            nodes.count(),
            np.bincount(labels),
        )

    def prepare(self):
        nodes, matrix, x = self.read()
        np.savez(self.directory / "store", matrix.indptr, matrix.indices, x.numpy())
        nodes[["label", "split"]].to_parquet(self.directory / "nodes.parquet")

    def _create_gcn(self, x, out_features, dropout_rate):
        return pyg.GCN(x.shape[1], inputs.HIDDEN, 2, out_features, dropout_rate, normalize=False)

    def fit_nodes(self):
        nodes, matrix, x = self.read()
        graph, y = to_normalised_adjacency(matrix), torch.tensor(pd.factorize(nodes["label"])[0])
        train_mask, val_mask = (
            torch.tensor(nodes["split"].eq(split).to_numpy()) for split in ("train", "val")
        )
        self.gcn = gcn = self._create_gcn(x, int(y.max()) + 1, 0.5)
        train_network(
            gcn,
            inputs.NODE_EPOCHS,
            lambda: [cross_entropy(gcn(x, graph)[train_mask], y[train_mask])],
            lambda: (gcn(x, graph).argmax(1) == y)[val_mask].float().mean(),
        )
        self.fitted = gcn, self._to_prediction_table(gcn(x, graph), nodes.index)

    def _to_prediction_table(self, scores, ids):
        table = pd.DataFrame(scores.detach().softmax(1).numpy(), ids)
        return table.assign(predicted=scores.argmax(1).numpy())

    def _save(self):
        network, table = self.fitted
        torch.save(network.state_dict(), self.directory / "model.pt")
        table.to_csv(self.directory / "out.csv")

    save_nodes = save_graphs = _save

    @torch.no_grad()
    def predict_nodes(self):
        nodes, matrix, x = self.read()
        self._to_prediction_table(self.gcn(x, to_normalised_adjacency(matrix)), nodes.index).to_csv(
            self.directory / "out.csv"
        )

    def explain(self):
        """Run GNNExplainer for its default 100 steps on node 0's 2-hop subgraph."""
        _, matrix, x = self.read()
        coo = to_normalised_adjacency(matrix).to_sparse_coo().coalesce()
        nodes, edge_index, index, edge_mask = k_hop_subgraph(0, 2, coo.indices().flip(0), True)
        model_config = {
            "mode": "multiclass_classification",
            "task_level": "node",
            "return_type": "raw",
        }
        explainer = Explainer(
            self.gcn, GNNExplainer(), "model", model_config, "common_attributes", "object"
        )
        explainer(x[nodes], edge_index, index=index, edge_weight=coo.values()[edge_mask])

    def embed(self):
        """Train with khop's loss, with neighbours as positives instead of random walk endpoints."""
        _, matrix, x = self.read()
        graph, encoder = to_normalised_adjacency(matrix), self._create_gcn(x, inputs.DIM, 0.2)
        starts, degrees = graph.crow_indices()[:-1], graph.crow_indices().diff()

        def iterate_losses():
            z = normalize(encoder(x, graph))
            positives = z[
                graph.col_indices()[starts + (torch.rand(len(z)) * degrees).int() % degrees]
            ]
            negative_loss = softplus(3 * z @ z[torch.randint(len(z), (128,))].T).mean()
            yield softplus(-3 * (z * positives).sum(1)).mean() + negative_loss

        return train_network(encoder, inputs.NODE_EPOCHS // 2, iterate_losses)(x, graph)

    def _find_top_k(self, z, known_adjacency, sources):
        """Return the top-k scores and targets of each source, excluding known links."""
        chunks = []
        for rows in sources.split(max(1, SCORE_CHUNK_SIZE // len(z))):
            scores = z[rows] @ z.T
            scores[known_adjacency[rows.numpy()].tocoo().coords] = -torch.inf
            chunks.append(scores.topk(inputs.TOP_K))
        return (torch.cat(column).ravel().numpy() for column in zip(*chunks, strict=True))

    def _recommend(self, z, known_adjacency, sources):
        scores, targets = self._find_top_k(z, known_adjacency, sources)
        columns = {
            "source": self.ids[sources.numpy().repeat(inputs.TOP_K)],
            "target": self.ids[targets],
        }
        return pd.DataFrame(columns | {"score": scores})

    def fit_links(self):
        """Train PyG's LightGCN with khop's loss, and rank the candidates of each held-out split."""
        _, edge_index, self.ids = self._read_edges()
        size, edge_index = len(self.ids), np.random.default_rng(0).permutation(edge_index, axis=1)
        train_edges, *held_out = np.split(
            edge_index, [int(fraction * edge_index.shape[1]) for fraction in (0.85, 0.9)], axis=1
        )
        known_adjacency, all_edges = (
            to_symmetric_csr(train_edges, size),
            to_symmetric_csr(edge_index, size),
        )
        graph, links = (
            to_normalised_adjacency(known_adjacency),
            torch.tensor(np.stack(known_adjacency.tocoo().coords)).long(),
        )
        self.model = model = pyg.LightGCN(size, inputs.DIM, 2, normalize=False)

        def iterate_losses():
            for rows in torch.randperm(links.shape[1]).split(inputs.LINK_BATCH_SIZE):
                z = normalize(model.get_embedding(graph))
                queries, negatives = 10 * z[links[0, rows]], z[torch.randperm(size)[:1024]]
                positive_scores = (queries * z[links[1, rows]]).sum(1)
                yield softplus((queries @ negatives.T).logsumexp(1) - positive_scores).mean()

        def rank_candidates(edges, max_scores=MAX_SCORES):
            queries = torch.tensor(np.unique(edges)[: max(1000, int(max_scores / size))])
            return list(self._find_top_k(model.get_embedding(graph), known_adjacency, queries))

        train_network(
            model,
            inputs.LINK_EPOCHS,
            iterate_losses,
            lambda: rank_candidates(held_out[0], 1e8),
            validate_every=1,
        )
        with torch.no_grad():
            list(map(rank_candidates, held_out))
            sources = torch.arange(size if size**2 <= MAX_SCORES else 1)
            z = model.get_embedding(to_normalised_adjacency(all_edges))
            self.fitted = model, self._recommend(z, all_edges, sources)

    def save_links(self):
        self._save()
        self.ids.to_frame().to_parquet(self.directory / "ids.parquet", index=False)

    def load_links(self):
        return torch.load(self.directory / "model.pt"), pd.read_parquet(
            self.directory / "ids.parquet"
        )

    def _compute_embeddings(self):
        edges, edge_index, _ = self._read_edges(self.ids)
        known_adjacency = to_symmetric_csr(edge_index, len(self.ids))
        return (
            edges,
            edge_index,
            known_adjacency,
            self.model.get_embedding(to_normalised_adjacency(known_adjacency)),
        )

    @torch.no_grad()
    def top_k(self):
        *_, known_adjacency, z = self._compute_embeddings()
        sources = torch.tensor(self.ids.get_indexer(read_csv(self.files.sources)["source"]))
        self._recommend(z, known_adjacency, sources).to_csv(self.directory / "out.csv", index=False)

    @torch.no_grad()
    def score_pairs(self):
        z, (pairs, edge_index, _) = self._compute_embeddings()[-1], self._read_edges(self.ids)
        scores = [(z[u] * z[v]).sum(1) for u, v in torch.tensor(edge_index).split(8192, 1)]
        pairs.assign(score=torch.cat(scores).numpy()).to_csv(
            self.directory / "out.csv", index=False
        )

    def _read_collection(self):
        names = "graphs", "nodes", "edges"
        graphs, nodes, edges = (read_csv(self.files.collection / f"{n}.csv") for n in names)
        keys = pd.MultiIndex.from_frame(nodes[["graph_id", "id"]])
        pairs = (
            pd.MultiIndex.from_frame(edges[["graph_id", name]]) for name in ("source", "target")
        )
        matrix = to_symmetric_csr(np.stack(list(map(keys.get_indexer, pairs))), len(nodes))
        x = torch.tensor(pd.get_dummies(nodes.drop(columns=["graph_id", "id"])).to_numpy("float32"))
        batch = torch.tensor(pd.factorize(nodes["graph_id"])[0])
        edge_indices = unbatch_edge_index(
            torch.tensor(np.stack(matrix.tocoo().coords)).long(), batch
        )
        y = torch.tensor(pd.factorize(graphs["label"])[0])
        attributes = zip(x.split(batch.bincount().tolist()), edge_indices, y, strict=True)
        return [Data(x, edge_index, y=label) for x, edge_index, label in attributes]

    def _apply_gin(self, batch):
        input_projection, layers, norms, head = self.gin
        h = dropout(input_projection(batch.x).relu_(), 0.1, head.training)
        for layer, norm in zip(layers, norms, strict=True):
            h = h + dropout(layer(norm(h), batch.edge_index).relu_(), 0.1, head.training)
        return head(pyg.global_add_pool(h.relu(), batch.batch, batch.num_graphs))

    @torch.no_grad()
    def _predict_logits(self, graphs):
        return torch.cat(list(map(self._apply_gin, DataLoader(graphs, 512))))

    def fit_graphs(self):
        graphs, width = self._read_collection(), inputs.HIDDEN
        layers = nn.ModuleList(pyg.GINConv(create_mlp(width, width, width)) for _ in range(3))
        norms = nn.ModuleList(nn.LayerNorm(width) for _ in layers)
        input_projection = nn.Linear(graphs[0].num_features, width)
        self.gin = nn.ModuleList([input_projection, layers, norms, create_mlp(width, width, 2)])
        train_graphs = [graph for index, graph in enumerate(graphs) if index % 5 > 1]
        batches = DataLoader(train_graphs, inputs.GRAPH_BATCH_SIZE, shuffle=True)
        train_network(
            self.gin,
            inputs.GRAPH_EPOCHS,
            lambda: (cross_entropy(self._apply_gin(batch), batch.y) for batch in batches),
            lambda: self._predict_logits(graphs[::5]),
            validate_every=min(5, -(-100 // len(batches))),  # khop's validation interval.
        )
        self.fitted = (
            self.gin,
            self._to_prediction_table(self._predict_logits(graphs), range(len(graphs))),
        )

    def predict_graphs(self):
        graphs = self._read_collection()
        self._to_prediction_table(self._predict_logits(graphs), range(len(graphs))).to_csv(
            self.directory / "out.csv"
        )
