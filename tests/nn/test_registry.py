import khop
from khop.nn.registry import LayerSpec
from tests.tasks.datasets import compute_accuracy, fit_node_predictor, make_community_tables


def test_a_registered_layer_is_available_to_the_estimators(monkeypatch, tmp_path):
    spec = LayerSpec(lambda config: khop.nn.SAGE(config.in_features, config.out_features, "max"))
    monkeypatch.setitem(khop.nn.LAYERS, "pool", spec)
    edges, nodes = make_community_tables()
    for sampling in {}, {"fanout": [5, 5], "epochs": 10}:
        fit_node_predictor(edges, nodes, model="pool", **sampling).save(tmp_path, force=True)
        assert compute_accuracy(khop.load(tmp_path).predict(khop.read(edges, nodes)), nodes) > 0.6
