"""The temporal sampler and the networks, on graphs that are built from arrays."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from scipy import sparse

from khop.data.edges import NO_EDGES
from khop.data.graph_data import GraphData, NodeData
from khop.data.rows.graph import ForeignKeyEdges
from khop.data.schema import EdgeSchema
from khop.errors import OptionError
from khop.graph.devices import CPU
from khop.model_selection.evaluator import Evaluator
from khop.models.config import ModelConfig
from khop.models.heads import Heads
from khop.models.rows import loader as loader_module
from khop.models.rows.inputs import RowInputs
from khop.models.rows.loader import RowLoader, plan_steps
from khop.models.rows.network import RowNetwork, TrainedRowNetwork
from khop.options.rows import RowOptions
from khop.preprocessing.features import Features
from khop.preprocessing.labels import LabelEncoder, Target
from khop.tables.ids import NodeIds
from khop.tasks.rows.objective import RowObjective
from khop.tasks.rows.search_space import get_trainer_options, list_configs
from khop.training import Trainer
from khop.training.context import Context
from khop.training.distributed import ProcessGroup
from tests.devices.fake_device import FakeDevice

DAY = 86_400.0
HEADS = Heads.fit([Target(LabelEncoder("y", "regress"), np.arange(2.0), np.ones(2, bool))], True)


def create_nodes(dense, time=None, dates=None, tags=None):
    count = len(dense)
    tags = sparse.csr_array(np.empty((count, 0)) if tags is None else tags, dtype=np.float32)
    features = Features(
        dense.astype(np.float32), tags, ["x"] * dense.shape[1], ["tags"] * tags.shape[1]
    )
    attributes = {"dates": np.empty((count, 0)) if dates is None else dates}
    return NodeData(
        NodeIds(pl.int_range(count, eager=True).cast(str)), features, None, time, attributes
    )


def create_graph(tables, parents):
    edges = {
        key: ForeignKeyEdges(
            EdgeSchema(),
            NO_EDGES,
            (len(rows), len(tables[key[2]])),
            parents=rows.astype(np.int32),
            child_time=tables[key[0]].time,
        )
        for key, rows in parents.items()
    }
    return GraphData(tables, edges)


def create_random_inputs(seed):
    """Return inputs with a junction, a self-reference, null keys, tied times and wide features."""
    rng = np.random.default_rng(seed)

    def draw_days(*shape):
        return DAY * rng.choice([*range(20), -np.inf, np.inf], shape)

    def draw_tags(count):
        return rng.random((count, 70)) < 0.1

    tables = {
        "users": create_nodes(
            rng.normal(size=(20, 2)), draw_days(20), draw_days(20, 2), draw_tags(20)
        ),
        "orders": create_nodes(rng.normal(size=(150, 3)), draw_days(150), draw_days(150, 1)),
        "items": create_nodes(rng.normal(size=(15, 100)), draw_days(15), tags=draw_tags(15)),
        "shops": create_nodes(rng.normal(size=(4, 1))),
        "likes": create_nodes(np.empty((90, 0)), draw_days(90)),
        "addresses": create_nodes(rng.normal(size=(60, 1))),
    }
    keys = [
        ("users", "referrer", "users"),
        ("orders", "buyer", "users"),
        ("orders", "seller", "users"),
        ("orders", "item", "items"),
        ("items", "shop", "shops"),
        ("likes", "user", "users"),
        ("likes", "item", "items"),
        ("addresses", "user", "users"),
    ]
    parents = {key: rng.integers(-1, len(tables[key[2]]), len(tables[key[0]])) for key in keys}
    aggregates = rng.choice([np.nan, -1, 2], (40, 3)).astype(np.float32)
    examples = rng.integers(20, size=40), DAY * rng.choice([5, 10, 15], 40)
    return RowInputs(create_graph(tables, parents), "users", *examples, DAY, aggregates, CPU)


def create_random_network(inputs, model, fanout=(3, 2, 2)):
    config = ModelConfig(
        model=model, hidden=8, heads=2, fanout=[] if model == "mlp" else list(fanout)
    )
    torch.manual_seed(0)
    weights = RowNetwork(config, RowLoader(inputs, config).shape, 1).state_dict()
    return TrainedRowNetwork(config, {name: torch.randn_like(x) / 4 for name, x in weights.items()})


def list_expected_neighbors(graph, step, row, cutoff, fanout):
    def is_visible(table, row):
        time = graph.node_types[table].time
        return row >= 0 and (time is None or time[row] <= cutoff)

    rows = [row] if is_visible(step.origin.table, row) else []
    if key := step.child_key:
        time, parents = graph.node_types[key[0]].time, graph.edge_types[key].parents
        rows = [
            child
            for child, parent in enumerate(parents)
            if parent == row and is_visible(key[0], child)
        ]
        rows.sort(key=lambda child: 0 if time is None else time[child])
        rows = rows[-fanout:] if fanout > 0 else rows
    if key := step.parent_key:
        rows = [graph.edge_types[key].parents[child] for child in rows]
        rows = [parent for parent in rows if is_visible(key[2], parent)]
    return rows


@pytest.mark.parametrize("fanout", [[3, 2, 1], [-1, -1]])
def test_sampler_matches_a_python_reference(fanout):
    inputs = create_random_inputs(len(fanout))
    loader = RowLoader(inputs, ModelConfig(fanout=fanout))
    sample = loader.sample(np.arange(len(inputs)))
    assert set(sample.edges) == set(loader.shape.steps)
    for step, (indptr, indices, _) in sample.edges.items():
        nodes = list(zip(*sample.nodes[step.destination], strict=True))
        assert len(set(nodes)) == len(nodes)
        for position, (row, cutoff) in enumerate(zip(*sample.nodes[step.origin], strict=True)):
            expected = list_expected_neighbors(
                inputs.graph, step, row, cutoff, fanout[step.origin.hop]
            )
            actual = [nodes[index] for index in indices[indptr[position] : indptr[position + 1]]]
            assert actual == [(neighbor, cutoff) for neighbor in expected]
    edge_count = sum(len(edges.indices) for edges in sample.edges.values())
    assert 0 < edge_count <= loader._compute_size_bound(np.arange(len(inputs)))


def test_steps_pass_through_junctions_and_never_return_by_the_same_key():
    steps = plan_steps(create_random_inputs(0).graph, "users", 2)
    tables = {step.destination.table for step in steps if step.origin.hop == 0}
    assert tables == {"users", "orders", "items", "addresses"}
    from_purchases = [
        step for step in steps if step.origin.child_key == ("orders", "buyer", "users")
    ]
    assert [step.parent_key[1] for step in from_purchases] == ["item", "seller"]


def remove_later_rows(inputs, cutoff, should_delete):
    """Alter the rows later than `cutoff`, and optionally delete those that no example refers to."""
    tables, new_rows, kept, is_later = {}, {}, {}, {}
    for name, nodes in inputs.graph.node_types.items():
        is_later[name] = later = (
            np.zeros(len(nodes), bool) if nodes.time is None else nodes.time > cutoff
        )
        kept[name] = is_kept = ~(later & should_delete)
        is_kept[inputs.index if name == inputs.table else []] = True
        new_rows[name] = np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1)
        dates = nodes.attributes["dates"]
        tables[name] = create_nodes(
            nodes.features.dense + 5 * later[:, None],
            None if nodes.time is None else nodes.time + DAY * later,
            dates + DAY * (later[:, None] | (dates > cutoff)),
            nodes.features.sparse.toarray() + later[:, None],
        )[np.flatnonzero(is_kept)]
    parents = {
        key: new_rows[key[2]][np.where(is_later[key[0]], 0, edges.parents)][kept[key[0]]]
        for key, edges in inputs.graph.edge_types.items()
    }
    return replace(
        inputs, graph=create_graph(tables, parents), index=new_rows[inputs.table][inputs.index]
    )


@pytest.mark.parametrize("model", ["sage", "transformer", "appnp", "mlp"])
@pytest.mark.parametrize("should_delete", [False, True])
def test_later_rows_change_no_prediction(model, should_delete):
    inputs = create_random_inputs(1)
    network, is_early = create_random_network(inputs, model), inputs.time <= 10 * DAY
    expected = network.predict(inputs, HEADS)
    actual = network.predict(remove_later_rows(inputs, 10 * DAY, should_delete), HEADS)
    torch.testing.assert_close(actual[is_early], expected[is_early])
    assert not torch.allclose(actual[~is_early], expected[~is_early])


@pytest.mark.parametrize("model", ["sage", "transformer"])
def test_prediction_is_independent_of_the_batch(model, monkeypatch):
    inputs = create_random_inputs(2)
    network = create_random_network(inputs, model, [3, 2])
    expected = network.predict(inputs, HEADS)
    assert not network.predict(inputs, HEADS, np.arange(0)).any()
    monkeypatch.setattr(loader_module, "MAX_PREDICTION_NODES", 1)
    torch.testing.assert_close(network.predict(inputs, HEADS, np.arange(8))[:8], expected[:8])


def create_task(inputs, labels, context=None, **options):
    target = Target(LabelEncoder("y", "regress"), labels, np.ones(len(labels), bool))
    is_train = np.arange(len(labels)) % 4 > 0
    heads = Heads.fit([target], is_train)
    return SimpleNamespace(
        inputs=inputs,
        train_rows=np.flatnonzero(is_train),
        labels=heads.encode([target], is_train),
        heads=heads,
        val_sample=Evaluator(heads, [target], ~is_train, ["r2"]),
        context=context or Context(),
        options=RowOptions(**options),
    )


def train_network(task):
    (config,) = list_configs(task.inputs, task.train_rows, task.options)
    options = config.trainer_options | get_trainer_options(config, task.train_rows)
    trainer = Trainer(partial(RowObjective, config, task), seed=0, context=task.context, **options)
    trainer.train(trainer.epochs)
    return TrainedRowNetwork(config, trainer.best_weights()), trainer.score[0]


@pytest.mark.parametrize(
    ("options", "can_learn"),
    [
        ({"model": "sage"}, True),
        ({"model": "transformer"}, True),
        ({"model": "sage", "depth": 1}, False),
        ({"model": "mlp"}, False),
    ],
)
def test_two_hops_learn_the_price_of_the_recently_ordered_items(options, can_learn):
    rng, count = np.random.default_rng(0), 600
    prices, items = rng.normal(size=(200, 1)), rng.integers(200, size=3 * count)
    time = DAY * np.repeat([1, 99, 101], count)
    tables = {
        "users": create_nodes(rng.normal(size=(count, 1))),
        "orders": create_nodes(rng.normal(size=(3 * count, 1)), time),
        "items": create_nodes(prices),
    }
    users = np.arange(count)
    graph = create_graph(
        tables, {("orders", "user", "users"): np.tile(users, 3), ("orders", "item", "items"): items}
    )
    inputs = RowInputs(
        graph, "users", users, np.full(count, 100 * DAY), DAY, np.empty((count, 0), np.float32), CPU
    )
    task = create_task(
        inputs, prices[items[count : 2 * count], 0], steps=100, batch_size=64, lr=0.02, **options
    )
    _, r2 = train_network(task)
    assert r2 > 0.8 if can_learn else r2 < 0.1


def test_mlp_learns_from_an_aggregate_with_missing_values():
    aggregates = np.random.default_rng(0).choice([np.nan, -1, 1], (40, 1)).astype(np.float32)
    inputs = replace(create_random_inputs(0), aggregates=aggregates)
    task = create_task(
        inputs,
        np.nan_to_num(aggregates[:, 0].astype(float), nan=2),
        model="mlp",
        dropout=0,
        steps=100,
        lr=0.02,
    )
    assert train_network(task)[1] > 0.8


@pytest.mark.parametrize("model", ["sage", "transformer"])
def test_network_trained_on_a_device_predicts_the_same_on_the_cpu(model, monkeypatch):
    # FakeDevice is thread-local.
    monkeypatch.setattr("khop.model_selection.sampling.get_prefetch_thread_count", lambda: 0)
    inputs = create_random_inputs(3)
    has_gpu = torch.cuda.is_available()
    on_device = replace(inputs, device=torch.device("cuda" if has_gpu else "meta"))
    options = {"model": model, "hidden": 8, "steps": 1, "fanout": [2], "depth": 1, "lr": 1.0}
    task = create_task(on_device, np.arange(40.0), Context(on_device.device), **options)
    with nullcontext() if has_gpu else FakeDevice():
        network, _ = train_network(task)
        expected = network.predict(on_device, task.heads)
    assert expected.std() > 1e-3
    torch.testing.assert_close(network.predict(inputs, task.heads), expected, atol=1e-4, rtol=1e-3)


def test_gradients_of_the_shards_sum_to_those_of_one_process():
    inputs = create_random_inputs(4)
    network = create_random_network(inputs, "sage", [2, 2])
    config = network.config | ModelConfig(batch_size=2, steps=1)

    def compute_gradient(rank, size):
        task = create_task(inputs, np.arange(40.0), Context(process_group=ProcessGroup(rank, size)))
        objective = RowObjective(config, task)
        objective.network.load_state_dict(network.weights)
        parameters = list(objective.network.parameters())
        gradients = torch.autograd.grad(
            next(objective.losses()), parameters, materialize_grads=True
        )
        return torch.cat([gradient.flatten() for gradient in gradients])

    # The third rank's shard is empty.
    torch.testing.assert_close(
        sum(compute_gradient(rank, 3) for rank in range(3)), compute_gradient(0, 1)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gcn"}, "Choose auto, sage"),
        ({"depth": 3, "fanout": [4, 2]}, "--depth 3 requires a --fanout"),
    ],
)
def test_conflicting_options_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        list_configs(create_random_inputs(0), np.arange(30), RowOptions(**options))
