import networkx as nx
import numpy as np
import pytest

import khop


@pytest.mark.parametrize("directed", [False, True])
def test_counts_match_networkx(directed):
    rng = np.random.default_rng(0)
    source, target = rng.integers(30, size=(2, 30)).tolist()
    source, target = [*source, 3, source[0], target[1]], [*target, 3, target[0], source[1]]
    labels = rng.integers(2, size=35)
    data = khop.read({"source": source, "target": target}, {"id": range(35), "y": labels})
    inspection = khop.inspect(data, directed=directed)

    graph = nx.empty_graph(35, nx.DiGraph if directed else nx.Graph)
    graph.add_edges_from(zip(source, target, strict=True))
    summary = inspection.to_dict()
    assert (summary["nodes"], summary["edges"]) == (35, graph.number_of_edges())
    assert summary["repeats"] == len(source) - graph.number_of_edges()
    assert summary["loops"] == nx.number_of_selfloops(graph)
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    assert inspection.degrees.tolist() == [degree for _, degree in graph.degree]
    assert summary["isolated"] == nx.number_of_isolates(graph)
    sizes = map(len, nx.connected_components(graph.to_undirected()))
    assert inspection.component_sizes.tolist() == sorted(sizes, reverse=True)
    homophily = np.mean([labels[u] == labels[v] for u, v in graph.edges])
    assert summary["labels"]["y"]["homophily"] == pytest.approx(homophily)


@pytest.mark.parametrize("label", ["churned", "loss"])
def test_columns_that_leak_the_label_are_reported(label, ring):
    rng = np.random.default_rng(0)
    loss = np.sort(rng.normal(size=300))  # Sorted rows must not make tied columns seem to leak.
    churned = loss > 0.5
    tables = ring(
        churned=churned,
        loss=loss,
        refund=np.exp(loss),
        reason=np.where(churned, rng.choice(["price", "moved"], 300), "stayed"),
        left_after=np.where(churned, rng.random(300), np.nan),
        noisy_loss=loss + rng.normal(size=300),
        noise=rng.integers(2, size=300),
    )
    inspection = khop.inspect(
        khop.read(*tables), label=label, ignore=list({"churned", "loss"} - {label})
    )
    expected = ["left_after", "reason", "refund"] if label == "churned" else ["refund"]
    assert inspection.find_leaking_columns(inspection.dataset.examples.targets[0]) == expected
    assert any("label leakage" in line for line in inspection.describe(brief=True))


def test_description_text(ring):
    tables = ring(y=["a", "a", "a", "\x1b[2J"], age=[1, 5, 2, 3], mail=list("wxyz"), city=["x"] * 4)
    assert str(khop.inspect(khop.read(*tables), label="y")).splitlines()[:-1] == [
        "Graph: 4 nodes, 4 edges from 'source' to 'target', "
        "0 isolated nodes, 0 self-loops, 0 repeated edges",
        "Degrees: min 2, median 2, mean 2.0, max 2",
        "Components: 1, the largest with 4 nodes",
        "Features, number: 'age'",
        "Dropped, identifier: 'mail'",
        "Dropped, constant: 'city'",
        "Label 'y': classify, 4 known, 2 classes: 'a' 75.0%, '\\x1b[2J' 25.0%",
    ]
