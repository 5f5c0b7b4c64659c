"""Estimators in threads, and in forked or spawned worker processes."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from polars.testing import assert_frame_equal

import khop
from tests.robustness.datasets import MODELS, fit_model, make_node_tables

UNGUARDED_SCRIPT = """
import multiprocessing, polars, khop

def count_edges():
    return khop.inspect(khop.read("edges.csv")).to_dict()["edges"]

print("started", flush=True)
polars.DataFrame({"source": [0, 1], "target": [1, 2]}).lazy().unique().sink_csv("edges.csv")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(count_edges))
"""


@pytest.fixture(scope="module")
def fitted_models():
    return [fit_model(name) for name in MODELS]


def predict(model, tables):
    return model.predict(khop.read(**tables))


def call_table_functions(directory, tables):
    """Call the public functions that use Polars, other than `predict` on tables."""
    store = khop.prepare(**tables, out=directory / "store", label="label")
    model = khop.NodePredictor(model="gcn", epochs=2)
    assert model.fit(store) is model
    model.save(directory / "run")
    model, data = khop.load(directory / "run"), khop.read(**tables)
    with pytest.raises(khop.DataError, match="unknown_id"):
        model.explain(data, "unknown_id")
    neighbours = khop.nearest(model.embed(data), "n1")
    return (
        len(model.predict(store, paged=True)),
        len(neighbours),
        str(khop.inspect(data, label="label")),
    )


def test_predict_is_thread_safe(fitted_models):
    expected = [predict(model, tables) for model, tables in fitted_models] * 4
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(predict, *zip(*fitted_models * 4, strict=True)))
    for pair in zip(actual, expected, strict=True):
        assert_frame_equal(*pair)


def test_concurrent_fits_equal_serial_fits():
    def fit_predict(seed):
        return fit_model("nodes", seed=seed)[0].predictions_

    with ThreadPoolExecutor(3) as pool:
        for seed, actual in enumerate(pool.map(fit_predict, range(3))):
            assert_frame_equal(actual, fit_predict(seed))


@pytest.mark.parametrize(
    "method", sorted({*multiprocessing.get_all_start_methods()} - {"forkserver"})
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_worker_results_equal_parent_process_results(fitted_models, method, tmp_path):
    if method == "fork":  # Each call starts an interpreter, so test one model per estimator class.
        fitted_models = [*{type(pair[0]): pair for pair in fitted_models}.values()]
    expected = [predict(model, tables) for model, tables in fitted_models]
    tables = make_node_tables()
    with multiprocessing.get_context(method).Pool(1) as pool:
        actual = pool.starmap_async(predict, fitted_models).get(300)
        result = pool.apply_async(call_table_functions, (tmp_path, tables))
        row_count, neighbour_count, inspection = result.get(300)
    for pair in zip(actual, expected, strict=True):
        assert_frame_equal(*pair)
    assert (row_count, neighbour_count) == (60, 10)
    assert inspection == str(khop.inspect(khop.read(**tables), label="label"))


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_forked_worker_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, timeout=300)
    assert output.split() == [b"started", b"2"]


def test_pickled_model_saves_the_same_run(fitted_models, tmp_path):
    for index, (model, _) in enumerate(fitted_models):
        model.save(original := tmp_path / f"original{index}")
        pickle.loads(pickle.dumps(model)).save(copy := tmp_path / f"copy{index}")
        assert all(
            file.read_bytes() == (copy / file.name).read_bytes() for file in original.iterdir()
        )
