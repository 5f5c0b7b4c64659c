"""The script that each rank runs in test_distributed.py."""

import math
import os
import shlex
import signal
import sys
from contextlib import suppress
from unittest.mock import patch

import torch

import khop
from khop.cli import run
from khop.data.shop import CHURN_QUERY, generate_shop
from khop.tasks.nodes.task import SampledNodeTask
from khop.training import Trainer, checkpoints
from khop.training.distributed import GradientReducer, init_process_group
from tests.tasks.datasets import make_community_tables
from tests.tasks.graphs.datasets import make_rings_and_paths

COMMANDS = {
    "nodes": "fit nodes --store store --label label --hidden 8 --steps 40",
    "rows": f"fit rows --store database_store --query '{CHURN_QUERY}' --effort quick --steps 16",
}


class StopTrainingError(Exception):
    pass


def compute_first_gradients():
    """Return the gradients of each task's first step, without dropout or neighbour sampling."""
    gradients, reduce_gradients, data = (
        {},
        GradientReducer.__call__,
        khop.read(*make_community_tables()),
    )
    options = {"model": "sage", "dropout": 0, "hidden": 8, "epochs": 1, "batch_size": 37}
    cases = {
        "nodes": (khop.NodePredictor(label=["label", "x0"], fanout=-1, **options), data),
        "links": (khop.LinkPredictor(fanout=-1, dim=8, **options), data),
        "embeddings": (khop.Embedder(fanout=-1, dim=8, **options), data),
        "graphs": (khop.GraphPredictor(**options), khop.read(**make_rings_and_paths())),
        "rows": (
            khop.RowPredictor(query=CHURN_QUERY, effort="quick", **options),
            khop.read(database=generate_shop(1_000)),
        ),
    }
    for name, (model, model_data) in cases.items():

        def record_gradients(self, loss, name=name):
            gradients[name] = reduce_gradients(self, loss)
            raise StopTrainingError

        with (
            patch.object(GradientReducer, "__call__", record_gradients),
            # The MLP baseline would take the first step, and it has dropout.
            patch.object(SampledNodeTask, "fit_baselines", return_value={}),
            suppress(StopTrainingError),
        ):
            model.fit(model_data)
    return gradients


def main():
    restart_count, original_run_epoch = os.environ["TORCHELASTIC_RESTART_COUNT"], Trainer._run_epoch
    checkpoints.MIN_SAVE_INTERVAL_SECONDS, checkpoints.MAX_SAVE_TIME_FRACTION = 0, math.inf

    def run_command(task, suffix, stop_signal=None, stop_epoch=None):
        def run_epoch(trainer):
            if (init_process_group().rank, trainer.epoch) == (1, stop_epoch):
                os.kill(os.getpid(), stop_signal)
            original_run_epoch(trainer)

        with patch.object(Trainer, "_run_epoch", run_epoch):
            return run(shlex.split(f"{COMMANDS[task]} --out {task}_{suffix}"))

    if restart_count == "0":
        torch.save(compute_first_gradients(), f"gradients{init_process_group().rank}.pt")
        assert [run_command(task, "uninterrupted") for task in COMMANDS] == [0, 0]
        # SIGTERM stops both ranks but not their processes, so one restart resumes both fits.
        assert run_command("rows", "resumed", signal.SIGTERM, 1) == 128 + signal.SIGTERM
        sys.exit(run_command("nodes", "resumed", signal.SIGKILL, 3))
    assert [run_command(task, "resumed") for task in COMMANDS] == [0, 0]


if __name__ == "__main__":
    main()
