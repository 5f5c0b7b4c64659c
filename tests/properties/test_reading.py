"""In every file format, the graph that is read equals a pure-Python reference."""

from collections import Counter

import numpy as np
import polars as pl
import pytest

import khop
from khop.data.loading import fit_node_dataset
from khop.options.tables import TableOptions
from tests.properties import generators
from tests.properties.generators import (
    FILE_FORMATS,
    enter_temporary_directory,
    parametrize_seeds,
    write_table,
)

LOSSLESS_POOLS = [  # Values that text formats represent without loss.
    *((pl.String, texts) for texts in generators.TEXT_POOLS[:7]),
    (pl.String, generators.TEXT_POOLS[11]),
    (pl.Boolean, [True, False]),
    (pl.Int64, [-5, 0, 12, 10**12]),
    (pl.Float64, [0.5, -1.25, 1e-7, 3e20]),
]


def compute_expected_edges(rows, directed):
    sums = Counter()
    for source, target, relation, weight in rows:
        sums[source, target, relation] += weight
    if directed:
        return dict(sums)
    symmetric_keys = [*sums, *((target, source, relation) for source, target, relation in sums)]
    return {(u, v, r): max(sums[u, v, r], sums[v, u, r]) for u, v, r in symmetric_keys}


def get_actual_edges(graph):
    ids, adjacency, schema = graph.nodes.ids[:], graph.edges.directions[0], graph.edges.schema
    targets, sources, edge_ids = adjacency.get_all_edges(np.arange(len(ids)))
    relations = [schema.relations[code] for code in adjacency.relation[edge_ids]]
    keys = list(zip(ids[sources], ids[targets], relations, strict=True))
    assert len(set(keys)) == len(keys)
    return dict(zip(keys, adjacency.weight[edge_ids] * schema.median_weight, strict=True))


@parametrize_seeds(60)
def test_graph_matches_the_edge_rows(rng):
    ids = generators.sample_ids(rng)
    pairs = generators.sample_edges(rng, ids) or [(ids[0], ids[0])]
    rows = [(*pair, rng.choice("rs"), rng.choice([0.0, 0.5, 2.0])) for pair in pairs]
    frame = pl.DataFrame(rows, ["source", "target", "kind", "w"], orient="row")
    options = TableOptions(weight="w", relation="kind", directed=rng.random() < 0.5)
    with enter_temporary_directory():
        file = write_table(frame, "edges", rng.choice(FILE_FORMATS))
        data = khop.prepare(file, out="store") if rng.random() < 0.3 else khop.read(file)
        graph = fit_node_dataset(data, options, print).graph
        assert sorted(graph.nodes.ids[:]) == sorted({node for pair in pairs for node in pair})
        assert get_actual_edges(graph) == pytest.approx(
            compute_expected_edges(rows, options.directed)
        )


@parametrize_seeds(100)
def test_every_known_label_is_one_of_the_classes(rng):
    nodes = pl.DataFrame({"id": range(12), "y": generators.sample_column(rng, 12)})
    options = TableOptions(label="y", task=rng.choice([None, "classify"]))
    try:
        data = khop.read({"a": [0], "b": [1]}, nodes)
        (target,) = fit_node_dataset(data, options, print).examples.targets
    except khop.DataError:
        return  # A clear error is also a valid outcome.
    assert len(target.values) == len(target.is_labelled) == 12
    if target.label.task == "classify":
        assert set(target.values[target.is_labelled]) == set(range(len(target.label.classes)))


@parametrize_seeds(60)
def test_encoding_is_independent_of_file_format(rng):
    ids = generators.sample_ids(rng)
    names = rng.sample([name for name in generators.COLUMN_NAMES if not name.isdecimal()], 3)
    columns = {name: generators.sample_column(rng, len(ids), LOSSLESS_POOLS) for name in names}
    nodes = pl.DataFrame({"id": ids, **columns, "label": [rng.choice("ab") for _ in ids]})
    edges = pl.DataFrame({"source": ids, "target": ids[::-1]})

    def encode_nodes(source):
        dataset = fit_node_dataset(khop.read(edges, source), TableOptions(label="label"), print)
        features, labels = dataset.graph.nodes.features, dataset.examples.targets[0].values
        matrix = np.hstack([features.dense, features.sparse.toarray()])
        column_names = features.dense_columns, features.sparse_columns
        return dataset.graph.nodes.ids[:].to_list(), column_names, matrix.tolist(), [*labels]

    with enter_temporary_directory():
        expected = encode_nodes(nodes)
        assert expected[0] == ids
        assert encode_nodes(write_table(nodes, "nodes", rng.choice(FILE_FORMATS))) == expected
