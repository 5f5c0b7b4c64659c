import gc
import math
import os
import signal

import pytest

import khop
from khop.data.shop import CHURN_QUERY, generate_shop
from khop.training import Trainer, checkpoints
from tests.tasks.datasets import make_community_tables
from tests.tasks.graphs.datasets import make_rings_and_paths
from tests.tasks.links.datasets import make_ring_edges

NODE_TABLES = dict(zip(("edges", "nodes"), make_community_tables(), strict=True))
CASES = {
    "search": (
        khop.NodePredictor(label="label", effort="quick", epochs=12, consistency=1),
        NODE_TABLES,
    ),
    "sampled": (khop.NodePredictor(label="label", fanout=3, steps=32, hidden=8), NODE_TABLES),
    "links": (khop.LinkPredictor(epochs=6, dim=8), {"edges": make_ring_edges()}),
    "graphs": (khop.GraphPredictor(epochs=4, hidden=8), make_rings_and_paths()),
    "embeddings": (khop.Embedder(fanout=3, steps=56, hidden=8, dim=8), NODE_TABLES),
    "rows": (
        khop.RowPredictor(query=CHURN_QUERY, effort="quick", steps=16, hidden=8),
        {"database": generate_shop(1_000)},
    ),
}


class SimulatedCrashError(Exception):
    pass


@pytest.fixture
def epoch_hooks(monkeypatch):
    """Return a list that records each epoch, and a dict of hooks.

    `hooks[n]` is called before the nth recorded epoch.
    """
    original_run_epoch, epochs, hooks = Trainer._run_epoch, [], {}

    def run_epoch(trainer):
        epochs.append(trainer.epoch)
        hooks.pop(len(epochs), lambda: None)()
        original_run_epoch(trainer)

    monkeypatch.setattr(Trainer, "_run_epoch", run_epoch)
    return epochs, hooks


def simulate_crash():
    raise SimulatedCrashError


@pytest.mark.parametrize("name", CASES)
def test_resumed_run_writes_identical_files(name, epoch_hooks, tmp_path, monkeypatch):
    (model, input_tables), (epochs, hooks), checkpoint = (
        CASES[name],
        epoch_hooks,
        tmp_path / "checkpoint",
    )
    data = khop.read(**input_tables)
    model.fit(data).save(tmp_path / "uninterrupted")
    epoch_count = len(epochs)
    epochs.clear()

    hooks[2] = lambda: os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        model.fit(data, checkpoint=checkpoint)
    assert len(epochs) == 2
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
        patch.setattr(checkpoints, "MIN_SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(checkpoints, "MAX_SAVE_TIME_FRACTION", math.inf)
        hooks[min(epoch_count - 1, 21)] = simulate_crash
        model.fit(data, checkpoint=checkpoint, resume=True)
    model.fit(data, checkpoint=checkpoint, resume=True).save(tmp_path / "resumed")
    assert len(epochs) == epoch_count + 1
    assert not checkpoint.exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    for file in (tmp_path / "uninterrupted").iterdir():
        assert (tmp_path / "resumed" / file.name).read_bytes() == file.read_bytes()


def test_checkpoint_of_another_run_is_neither_loaded_nor_deleted(epoch_hooks, tmp_path):
    (model, input_tables), (_, hooks) = CASES["graphs"], epoch_hooks
    hooks[1] = lambda: os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        model.fit(khop.read(**input_tables), checkpoint=tmp_path)
    (checkpoint_file,) = tmp_path.iterdir()
    other_data = khop.read(**input_tables | {"edges": input_tables["edges"][1:]})
    with pytest.raises(khop.OptionError, match="other options, tables"):
        model.fit(other_data, checkpoint=tmp_path, resume=True)
    model.fit(other_data, checkpoint=tmp_path)
    assert checkpoint_file.exists()


@pytest.mark.parametrize("name", ["sampled", "embeddings"])
def test_estimator_with_lazy_output_tables_keeps_no_reference_to_a_trainer(name, tmp_path):
    def count_trainers():
        gc.collect()
        return sum(type(value) is Trainer for value in gc.get_objects())

    template, input_tables = CASES[name]
    model, trainer_count = type(template)(**template.get_params()), count_trainers()
    model.fit(khop.read(**input_tables), checkpoint=tmp_path)
    assert count_trainers() <= trainer_count
