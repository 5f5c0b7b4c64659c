"""Every task on an accelerator: a GPU if there is one, otherwise `FakeDevice`."""

from contextlib import nullcontext

import pytest
import torch

pl = pytest.importorskip("polars")

from polars.testing import assert_frame_equal  # noqa: E402

import khop  # noqa: E402
from khop.tasks.links.objective import LinkObjective  # noqa: E402
from khop.tasks.nodes.objectives import FullBatchObjective  # noqa: E402
from tests.devices.fake_device import FakeDevice  # noqa: E402
from tests.tasks.datasets import make_community_tables  # noqa: E402
from tests.tasks.graphs.datasets import make_rings_and_paths, make_visits  # noqa: E402
from tests.tasks.links.datasets import make_triples  # noqa: E402

HAS_GPU = torch.cuda.is_available()
DEVICE, device_context = ("cuda", nullcontext) if HAS_GPU else ("meta", FakeDevice)
ROW = pl.int_range(pl.len())
EDGES, NODES = make_community_tables(60)
EDGES = EDGES.with_columns(w=ROW % 5 + 1, kind=ROW % 2)
WITH_FEATURES = {
    "edges": EDGES,
    "nodes": NODES.with_columns(tags=pl.format("a{}|b{}", ROW % 30, ROW % 29)),
}
FEATURELESS = {"edges": EDGES, "nodes": NODES.select("id", "label")}
SKEWED = {
    "edges": pl.concat([EDGES, EDGES[:20]]),
    "nodes": NODES.with_columns(
        revenue=(2 * pl.col("x0")).exp(),
        level=pl.format(
            "{}{}", pl.when(ROW % 5 == 0).then(pl.lit("<")).otherwise(pl.lit("")), "x1"
        ),
    ),
}
COLUMN_OPTIONS = {
    "label": ["label", "x0"],
    "weight": "w",
    "relation": "kind",
    "edge_features": "w",
    "directed": True,
}
CASES = {
    "auto": (khop.NodePredictor, WITH_FEATURES, {"label": "label", "effort": "quick", "depth": 2}),
    "featureless": (
        khop.NodePredictor,
        FEATURELESS,
        {"model": "gat", "consistency": 1, "smoothing": 1},
    ),
    **{
        name: (
            khop.NodePredictor,
            WITH_FEATURES,
            COLUMN_OPTIONS | {"model": name, "label_inputs": True},
        )
        for name in ("relational", "gin", "graphnetwork", "transformer")
    },
    "skewed label": (khop.NodePredictor, SKEWED, {"label": ["revenue", "level"], "model": "sage"}),
    "sampled": (
        khop.NodePredictor,
        WITH_FEATURES,
        COLUMN_OPTIONS | {"fanout": 3, "label_inputs": True},
    ),
    "links": (khop.LinkPredictor, WITH_FEATURES, {"dim": 4}),
    "sampled links": (khop.LinkPredictor, WITH_FEATURES, {"dim": 4, "fanout": 3}),
    "triples": (khop.LinkPredictor, {"edges": make_triples()}, {"relation": "relation", "dim": 4}),
    "embeddings": (khop.Embedder, WITH_FEATURES, {"dim": 4}),
    "sampled embeddings": (khop.Embedder, WITH_FEATURES, {"dim": 4, "fanout": 3}),
    "graphs": (khop.GraphPredictor, make_rings_and_paths(30), {"edge_features": "length"}),
    "records": (khop.GraphPredictor, make_visits(30), {"node_type": "type"}),
}


@pytest.mark.parametrize("name", CASES)
def test_model_trained_on_the_device_predicts_the_same_on_the_cpu(name, tmp_path):
    estimator_class, inputs, options = CASES[name]
    data = khop.read(**inputs)
    size_options = {} if name == "triples" else {"hidden": 8}
    with device_context():
        model = estimator_class(device=DEVICE, epochs=2, threads=1, **size_options | options).fit(
            data
        )
        embeddings = model.embed(data)
        pairs = [inputs["edges"][:9]] if estimator_class is khop.LinkPredictor else []
        expected = model.predict(data, *pairs)
        model.save(tmp_path / "run")
    if HAS_GPU:
        estimator_class(**model.get_params()).fit(data).save(tmp_path / "repeat")
        files = [tmp_path / run / "model.safetensors" for run in ("run", "repeat")]
        assert files[0].read_bytes() == files[1].read_bytes()
    cpu_model = khop.load(tmp_path / "run").set_params(device="cpu")
    numeric_columns = pl.selectors.float() | pl.selectors.array()
    assert_frame_equal(
        cpu_model.predict(data, *pairs).select(numeric_columns),
        expected.select(numeric_columns),
        abs_tol=1e-3,
    )
    assert_frame_equal(cpu_model.embed(data), embeddings, abs_tol=1e-3)


@pytest.mark.skipif(HAS_GPU, reason="only FakeDevice counts transfers")
@pytest.mark.parametrize("options", [{"epochs": 1}, {"steps": 1, "fanout": 3}])
def test_training_steps_do_not_synchronize_with_the_host(options):
    def count_transfers(factor):
        scaled_options = {
            name: value * factor for name, value in options.items() if name != "fanout"
        }
        with FakeDevice() as device:
            settings = (
                COLUMN_OPTIONS
                | options
                | scaled_options
                | {"label_inputs": True, "hidden": 8, "device": "meta"}
            )
            khop.NodePredictor(model="gat", **settings).fit(khop.read(**WITH_FEATURES))
        # A full-batch step is captured as a CUDA graph, which cannot contain a host-to-device copy.
        return device.sync_count, device.upload_count * ("epochs" in options)

    assert count_transfers(1) == count_transfers(4)


@pytest.mark.skipif(HAS_GPU, reason="only FakeDevice counts transfers")
@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (SKEWED, {"label": ["revenue", "level"], "label_inputs": True, "residual": True}),
        (FEATURELESS, {"smoothing": 1, "structure": True}),
    ],
)
def test_transfer_count_is_independent_of_the_epoch_count(inputs, options):
    def count_transfers(epochs):
        with FakeDevice() as device:
            model = khop.NodePredictor(model="sage", hidden=8, epochs=epochs, device="meta")
            model.set_params(threads=1, **options).fit(khop.read(**inputs))
        return device.sync_count, device.upload_count

    assert count_transfers(1) == count_transfers(4)


def test_out_of_memory_falls_back_to_sampling_or_raises(monkeypatch, capsys):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FullBatchObjective, "losses", raise_out_of_memory)
    model = khop.NodePredictor(label="label", model="sage", epochs=1, quiet=False)
    assert "--fanout" in model.fit(khop.read(**WITH_FEATURES)).summary()
    assert "ran out of memory" in capsys.readouterr().err
    monkeypatch.setattr(LinkObjective, "losses", raise_out_of_memory)
    with pytest.raises(khop.OptionError, match="--device cpu"):
        khop.LinkPredictor().fit(khop.read(EDGES))


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta"])
def test_unavailable_device_is_rejected(name):
    with pytest.raises(khop.OptionError, match="--device cpu"):
        khop.Embedder(device=name).fit(khop.read(EDGES))
