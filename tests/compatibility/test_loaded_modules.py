"""A loaded model builds each module once, and its modules hold only parameters and buffers."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass

import numpy as np
import pytest
import torch
from polars.testing import assert_frame_equal
from scipy.sparse import issparse

import khop
from khop.data.graph_data import GraphData
from khop.graph import Graph, SparseMatrix
from tests.compatibility.formats import FIXTURE_DIRECTORY, predict, read_tables

CASES = "nodes featureless sampled columns relational encoder links friends facts shapes records"
DATA_TYPES = torch.Tensor, np.ndarray, Graph, SparseMatrix, GraphData


@pytest.fixture(params=CASES.split())
def directory(request):
    return FIXTURE_DIRECTORY / "format2" / request.param


@pytest.fixture
def built_modules(monkeypatch):
    """Return a list that records each module on which `load_state_dict` is called."""
    modules, load_state_dict = [], torch.nn.Module.load_state_dict

    def record_module(module, *args, **kwargs):
        modules.append(module)
        return load_state_dict(module, *args, **kwargs)

    monkeypatch.setattr(torch.nn.Module, "load_state_dict", record_module)
    return modules


def find_data_attributes(value, path):
    """Return the paths of graphs, arrays and tensors in `value`, except parameters and buffers."""
    if isinstance(value, DATA_TYPES) or issparse(value):
        return [path]
    if isinstance(value, torch.nn.Module) or (is_dataclass(value) and hasattr(value, "__dict__")):
        value = {k: v for k, v in vars(value).items() if k not in ("_parameters", "_buffers")}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    items = value.items() if isinstance(value, dict) else ()
    return [name for key, item in items for name in find_data_attributes(item, f"{path}.{key}")]


def test_each_module_is_built_once(directory, built_modules):
    model = khop.load(directory)
    expected = predict(model, read_tables(directory))
    module_count = len(built_modules)
    assert 1 <= module_count <= max(1, len(model._ensemble.networks))
    for _ in range(2):
        assert predict(model, read_tables(directory)).equals(expected)
    assert len(built_modules) == module_count


def test_modules_hold_no_graph_or_features(directory, built_modules):
    def count_graphs():
        gc.collect()
        return sum(type(value) in (Graph, GraphData) for value in gc.get_objects())

    model, graph_count = khop.load(directory), count_graphs()
    predict(model, read_tables(directory))
    assert built_modules
    assert find_data_attributes(built_modules, "modules") == []
    assert count_graphs() == graph_count


def test_model_is_thread_safe_and_picklable_after_predict(directory):
    expected, model = predict(khop.load(directory), read_tables(directory)), khop.load(directory)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: predict(model, read_tables(directory)), range(6)))
    results.append(predict(pickle.loads(pickle.dumps(model)), read_tables(directory)))
    for actual in results:
        assert_frame_equal(actual, expected)
