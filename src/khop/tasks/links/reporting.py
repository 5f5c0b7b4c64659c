"""The report sections of a link model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.explain.feature_importance import plot_feature_importance
from khop.models.links.history import LinkHistory
from khop.models.links.network import TrainedLinkNetwork
from khop.models.links.scorers import LinkScorer
from khop.report import Section, TableSection
from khop.report.diagnostics import MAX_POINTS, plot_embeddings
from khop.tasks.links.predictions import find_top_k

NUM_EXAMPLES, NUM_LISTED_NODES = 6, 5


def list_example_recommendations(scorer: LinkScorer, history: LinkHistory) -> Section:
    """Tabulate the known and recommended links of sampled nodes, preferring degree 3 or more."""
    space, schema, ids = history.space, history.schema, history.graph.nodes.ids.to_series()
    links = history.links if space.is_ordered else space.add_inverses(history.links)
    link_keys = space.get_query_keys(links)
    keys, first_links, counts = np.unique(link_keys, return_index=True, return_counts=True)
    sample = np.random.default_rng(0).permutation(len(keys))
    sample = sample[np.argsort(counts[sample] < 3, kind="stable")[:NUM_EXAMPLES]]
    queries, rows = links[:2, first_links[sample]], []
    scores, nodes = find_top_k(scorer, history, queries, NUM_LISTED_NODES)
    for index, (head, relation) in enumerate(queries.T.tolist()):
        known = ids.gather(links[2, link_keys == keys[sample[index]]][: NUM_LISTED_NODES + 1])
        query = ids[head] + (f", {schema.relations[relation]}" if schema.relations else "")
        known_text = ", ".join(known[:NUM_LISTED_NODES]) + ", …" * (len(known) > NUM_LISTED_NODES)
        recommended = ids.gather(nodes[index, np.isfinite(scores[index])])
        rows.append((query, known_text, ", ".join(recommended)))
    header = [str(schema.source), "Known", "Recommended"]
    return TableSection("Example recommendations", "New links, by decreasing score.", header, rows)


def create_network_sections(
    best_network: TrainedLinkNetwork, history: LinkHistory, val_links: np.ndarray
) -> Iterator[Section]:
    network, space, schema = best_network.load_module(history), history.space, history.schema
    nodes = np.random.default_rng(0).permutation(space.num_nodes - 1)[:MAX_POINTS]
    node_types = np.where(nodes < space.sources.stop, str(schema.source), str(schema.target))
    z = network.create_scorer(history).z[nodes]
    yield plot_embeddings(z, node_types.tolist() if space.is_bipartite else None, "nodes")
    if best_network.is_embedding_table or best_network.config.fanout:
        return
    loader, (head, relation, tail) = history.full_batch_loader, val_links[:, :MAX_POINTS]
    batch = loader.collate(network.encoder, loader.sample(best_network.config))
    features = history.graph.nodes.features

    def compute_margin(scaled: dict[str, Any]) -> Tensor:
        """Return the scores of the true links, minus those of their heads with the mean tail."""
        z = network.normalize(network.encoder.forward_batch(batch.with_features(**scaled)))
        queries = network.decode(z[head], torch.from_numpy(relation))
        return (queries * (z[tail] - z[tail].mean(0))).sum()

    yield from plot_feature_importance(compute_margin, **batch.get_named_features(features))
