from collections import defaultdict

import numpy as np
import pytest

from khop import DataError
from khop.data.edges import EdgeRows, merge_edges
from khop.data.graph_data import EdgeData
from khop.data.schema import EdgeSchema


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("has_attributes", [False, True])
def test_merged_edges_match_a_reference_implementation(directed, has_attributes):
    rng = np.random.default_rng(0)
    edge_index, relation = rng.integers(-1, 8, (2, 150)), rng.integers(3, size=150)
    weight, features = rng.random(150), rng.random((150, 2))
    rows = defaultdict(list)
    for row, (source, target) in enumerate(edge_index.T):
        if min(source, target) >= 0:
            rows[target, source, relation[row]].append(row)
    reverse_rows = (
        {} if directed else {(s, t, r): row_indices for (t, s, r), row_indices in rows.items()}
    )
    expected = sorted({*rows, *reverse_rows})

    columns = (weight, relation, features) if has_attributes else (None, relation, None)
    merged = merge_edges(edge_rows := EdgeRows(edge_index, *columns), 8, directed)
    edges = EdgeData(EdgeSchema(is_directed=directed), edge_rows, (8, 8))
    graph = edges.graph
    assert np.array_equal(np.c_[graph.target, graph.source, graph.relation], expected)
    distinct = {(t, s, r) if directed else (min(t, s), max(t, s), r) for t, s, r in expected}
    assert edges.num_distinct_edges == len(distinct)
    row_keys = zip(*edge_index[::-1], relation, strict=True)
    assert edges.edge_ids.tolist() == [expected.index(k) if k in rows else -1 for k in row_keys]
    directions = [(rows.get(key, []), reverse_rows.get(key, [])) for key in expected]
    counts = np.array([max(map(len, pair)) for pair in directions])
    counts = np.where(
        (graph.source == graph.target).numpy() & (not directed), -(-counts // 2), counts
    )
    assert np.allclose(merged.encode(max_count=99)[1][:, -1], np.log(counts))
    if has_attributes:
        assert np.allclose(
            graph.weight, [max(weight[a].sum(), weight[b].sum()) for a, b in directions]
        )
        assert np.allclose(merged.features, [features[a + b].mean(axis=0) for a, b in directions])


def test_explicit_reverse_edges_do_not_change_an_undirected_graph(fit_dataset):
    one_direction = {"source": ["c", "a"], "target": ["b", "b"], "w": [1, 2], "kind": ["x", "y"]}
    both_directions = {
        "source": list("abbc"),
        "target": list("bacb"),
        "w": [2, 2, 1, 1],
        "kind": list("yyxx"),
    }
    expected, actual = (
        fit_dataset(e, weight="w", edge_features="kind").graph
        for e in (one_direction, both_directions)
    )
    assert expected.nodes.ids[:].equals(actual.nodes.ids[:])
    for name in "source", "target", "weight":
        assert getattr(expected.edges.graph, name).equal(getattr(actual.edges.graph, name))
    assert expected.edges.features.tolist() == [[0, 1]] * 2 + [[1, 0]] * 2
    assert np.array_equal(expected.edges.features, actual.edges.features)


@pytest.mark.parametrize(
    ("value", "problem"),
    [("-1", "negative"), ("", "not a weight"), ("inf", "infinite"), ("x", "not a number")],
)
def test_invalid_weight_error_reports_the_row(value, problem, save, fit_dataset):
    with pytest.raises(DataError, match=f"e.csv, row 3, column 'w': .* is {problem}"):
        fit_dataset(save("e.csv", f"source,target,w\na,b,1\nb,c,{value}\n"), weight="w")


def test_relations_keep_their_indices_at_prediction(fit_dataset, transform_dataset):
    edges = {"head": ["a", "a"], "type": ["likes", "knows"], "tail": ["b", "b"]}
    dataset = fit_dataset(edges, relation="type", directed=True)
    assert dataset.schema.edges.relations == ["knows", "likes"]
    new = transform_dataset(dataset, edges | {"type": ["likes"] * 2})
    assert new.graph.edges.graph.relation.tolist() == [1]
    with pytest.raises(DataError, match="'owes' is a relation that was not in the training data"):
        transform_dataset(dataset, edges | {"type": ["likes", "owes"]})
