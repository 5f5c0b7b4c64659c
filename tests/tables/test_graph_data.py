"""Tests of graphs with several node types, and of the migration of saved schemas."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import khop
from khop.data.edges import EdgeRows
from khop.data.graph_data import SOURCE, TARGET
from khop.data.link_queries import read_link_queries
from khop.data.loading import fit_edge_scales, fit_link_dataset, load_dataset
from khop.data.schema import Schema
from khop.options.links import LinkOptions
from khop.persistence.migrations import upgrade_schema

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "compatibility"


@pytest.fixture
def bipartite_dataset():
    data = khop.read(
        {"user": ["1", "2", "2"], "item": ["1", "1", "3"], "w": [2.5, 5.0, 90.0]},
        source_nodes={"user": ["1", "2"], "age": [20.5, 30.5]},
        target_nodes={"item": ["1", "3", "4"], "price": [1.5, 2.5, 4.0]},
    )
    options = LinkOptions(source="user", target="item", weight="w", bipartite=True)
    return fit_link_dataset(data, options)


def test_each_node_type_has_its_own_indices(bipartite_dataset):
    assert bipartite_dataset.schema.is_bipartite
    assert bipartite_dataset.graph.node_types[TARGET].ids[:].to_list() == ["1", "3", "4"]
    assert bipartite_dataset.graph.edges.rows.edge_index.tolist() == [[0, 1, 1], [0, 0, 1]]


def test_to_homogeneous_numbers_nodes_by_type(bipartite_dataset):
    graph = bipartite_dataset.graph.to_homogeneous(padding=1)
    assert graph.nodes.ids[:].to_list() == ["1", "2", "1", "3", "4", ""]
    assert graph.nodes.attributes["node_type"].tolist() == [0, 0, 1, 1, 1, 1]
    assert graph.nodes.is_in_node_table.tolist() == [True] * 5 + [False]
    assert graph.edges.rows.edge_index.tolist() == [[0, 1, 1], [2, 2, 3]]
    expected = np.zeros((6, 2), np.float32)
    expected[:2, :1] = bipartite_dataset.graph.node_types[SOURCE].features.dense
    expected[2:5, 1:] = bipartite_dataset.graph.node_types[TARGET].features.dense
    assert np.array_equal(graph.nodes.features.dense, expected)
    assert graph.nodes[np.array([3, 3, 0])].attributes["node_type"].tolist() == [1, 1, 0]


def test_unknown_query_ids_are_the_padding_node(bipartite_dataset):
    queries = read_link_queries(
        {"user": ["2", "9"], "item": ["4", "1"]}, bipartite_dataset.graph, False
    )
    assert queries.edge_index.tolist() == [[1, 5], [4, 2]]


def test_edge_scales_come_from_training_rows(bipartite_dataset):
    dataset = fit_edge_scales(bipartite_dataset, np.array([True, False, False]))
    edges = dataset.graph.edges
    assert dataset.schema.edges.median_weight == 2.5
    assert edges.graph.weight[edges.edge_ids].tolist() == [1, 2, 36]


def test_edge_rows_are_indexed_and_concatenated_with_their_columns():
    rows = EdgeRows(np.array([[0, 1], [1, 2]]), time=np.array([5, 6]))
    result = EdgeRows.concatenate([rows[np.array([False, True])], rows])
    assert (len(result), result.weight, result.time.tolist()) == (3, None, [6, 5, 6])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("columns", "nodes"),
        ("encoder", "embeddings"),
        ("links", "links"),
        ("facts", "links"),
        ("shapes", "graphs"),
        ("records", "graphs"),
        ("molecules", "graphs"),
    ],
)
def test_migrated_schema_round_trips_and_encodes_its_tables(version, name, task):
    directory = FIXTURE_DIRECTORY / f"format{version}" / name
    with safe_open(directory / "model.safetensors", "np") as file:
        state = json.loads(file.metadata()["khop"])["model"]["schema"]
    schema = Schema.from_state(upgrade_schema(task, state))
    assert Schema.from_state(json.loads(json.dumps(schema.to_state()))) == schema
    paths = {path.stem: path for path in directory.glob("*.parquet") if path.stem != "expected"}
    dataset = load_dataset(schema, khop.read(**paths), None, print)
    assert dataset.graph.node_types.keys() == schema.node_types.keys()
    assert dataset.graph.edges.num_edges > 0
