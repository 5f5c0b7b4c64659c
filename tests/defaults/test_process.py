"""Imports, logging, fitted attributes, thread limits and the rendezvous of ranks."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

import khop
from khop.training import Trainer, progress
from khop.utils import resources
from tests.tasks.datasets import make_community_tables

PRINT_POOL_SIZES = """
import pathlib, sys
from khop.utils import resources
from khop.cli import run
resources.CGROUP_FILE, resources.CGROUP_ROOT = pathlib.Path("cgroup"), pathlib.Path()
run(sys.argv[1:])
import polars, torch
print(polars.thread_pool_size(), torch.get_num_threads())
"""
PREDICT_UNDER_LIMIT = """
import psutil, resource
from khop.cli import run
from khop.persistence import outputs
write, limits = outputs.write_content, resource.getrlimit(resource.RLIMIT_AS)
def write_under_limit(pages, path):
    table = pages.collect()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms, limits[1]))
    try:
        write(table, path)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
outputs.write_content = write_under_limit
for out in "p.csv", "p.parquet":
    print(run(f"predict run --edges edges.csv --nodes nodes.csv --quiet --out {out}".split()))
"""
REDUCE_OVER_RANKS = """
from khop.training.distributed import init_process_group
group = init_process_group()
print(group.reduce_any(group.rank == 0, group.rank == 1, False))
"""


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def test_graph_subpackage_is_imported_on_attribute_access():
    assert run_python("import khop; print(khop.graph.Packed.__name__)").strip() == "Packed"


@pytest.fixture
def fit_with_messages(monkeypatch):
    """Return a function that runs a fit, which logs a note and one progress message per epoch."""
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    edges, nodes = make_community_tables(60)
    data = khop.read(edges, nodes.with_columns(constant=1))

    def fit_model(quiet):
        model = khop.NodePredictor(label="label", model="gcn", epochs=2, quiet=quiet).fit(data)
        assert model.notes_
        return model

    return fit_model


def test_quiet_fit_prints_nothing(fit_with_messages, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])  # pytest's handlers disable `lastResort`.
        fit_with_messages(quiet=True)
    assert capfd.readouterr() == ("", "")


def test_quiet_fit_propagates_messages_to_the_khop_logger(fit_with_messages, caplog, capfd):
    with caplog.at_level(logging.INFO, logger="khop"):
        model = fit_with_messages(quiet=True)
    assert {(record.name, record.levelno) for record in caplog.records} == {("khop", logging.INFO)}
    for expected in "60 nodes", "Training: 100%", *model.notes_:
        assert caplog.text.count(expected) == 1
    assert capfd.readouterr() == ("", "")


def test_verbose_fit_writes_each_message_to_stderr_once(fit_with_messages, caplog, capfd):
    for _ in range(2):  # Handlers must not accumulate.
        with caplog.at_level(logging.INFO, logger="khop"):
            model = fit_with_messages(quiet=False)
        stdout, stderr = capfd.readouterr()
        assert stdout == ""
        for expected in "60 nodes", "Training: 100%", *model.notes_:
            assert stderr.count(expected) == 1
    assert not caplog.records  # Propagation would duplicate them in the root logger's handlers.


@pytest.mark.parametrize(
    ("name", "options", "attribute"),
    [("NodePredictor", {"label": "label"}, "predictions_"), ("Embedder", {}, "embeddings_")],
)
def test_only_fit_sets_the_result_table(name, options, attribute, tmp_path):
    model = getattr(khop, name)(model="gcn", epochs=1, **options)
    assert not hasattr(model, attribute)
    model.fit(khop.read(*make_community_tables(60))).save(tmp_path)
    assert len(getattr(model, attribute)) == 60
    assert not hasattr(khop.load(tmp_path), attribute)


@pytest.mark.parametrize(
    ("files", "threads", "expected"),
    [
        ({"job/cpu.max": "150000 100000", "job/task/cpu.max": "max 100000"}, None, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, None, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, 3),
        ({"cpu.max": "100000 100000"}, 2, 2),
    ],
)
def test_cpu_quota_limits_the_training_thread_count(
    files, threads, expected, tmp_path, monkeypatch, request
):
    for name, text in (files | {"cgroup": "0::/job/task"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    thread_counts, run_epoch, original_count = set(), Trainer._run_epoch, torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(original_count))
    torch.set_num_threads(3)

    def record_thread_count(trainer):
        thread_counts.add(torch.get_num_threads())
        run_epoch(trainer)

    monkeypatch.setattr(Trainer, "_run_epoch", record_thread_count)
    options = {"label": "label", "model": "gcn", "epochs": 1, "threads": threads}
    khop.NodePredictor(**options).fit(khop.read(*make_community_tables(60)))
    assert thread_counts == {expected}


@pytest.mark.parametrize(("quota", "option"), [("100000", []), ("max", ["--threads", "1"])])
def test_cli_limits_polars_and_torch_thread_pools(quota, option, tmp_path):
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    environment = {
        name: value for name, value in os.environ.items() if not name.endswith("_THREADS")
    }
    command = ["embed", "--edges", "absent.csv", "--out", "run", *option]
    assert run_python(PRINT_POOL_SIZES, *command, cwd=tmp_path, env=environment).strip() == "1 1"


def test_rendezvous_ignores_restart_counts():
    """As under `torchrun`, the TCPStore keeps the keys of the first attempt after a restart."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, None, True, timedelta(seconds=120))
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_RUN_ID": "job",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
    }

    def run_rank(rank, restart_count):
        overrides = {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": str(restart_count)}
        return run_python(REDUCE_OVER_RANKS, env=environment | overrides, timeout=120).strip()

    for restart_counts in (0, 0), (0, 1):
        with ThreadPoolExecutor(2) as pool:
            assert [*pool.map(run_rank, (0, 1), restart_counts)] == ["[True, True, False]"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced address-space limit")
def test_write_at_the_address_space_limit_exits_with_status_2(tmp_path):
    for name, table in zip(("edges", "nodes"), make_community_tables(60), strict=True):
        table.write_csv(tmp_path / f"{name}.csv")
    data = khop.read(tmp_path / "edges.csv", tmp_path / "nodes.csv")
    khop.NodePredictor(label="label", model="gcn", epochs=1).fit(data).save(tmp_path / "run")
    assert run_python(PREDICT_UNDER_LIMIT, cwd=tmp_path).split() == ["2", "2"]
    assert not [*tmp_path.glob("p.*")]
