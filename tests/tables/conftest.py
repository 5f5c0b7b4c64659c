import json

import numpy as np
import polars as pl
import pytest

from khop.data.encoding import encode_tables
from khop.data.loading import fit_node_dataset
from khop.data.schema import Schema
from khop.options.tables import ReadOptions, TableOptions
from khop.tables.sources import read


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Return a function that writes text or bytes to a file in the working directory."""
    monkeypatch.chdir(tmp_path)

    def write_file(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write_file


@pytest.fixture
def fit_dataset():
    """Return a function that fits a schema to tables and encodes them."""

    def fit_tables(edges, nodes=None, **options):
        return fit_node_dataset(read(edges, nodes), TableOptions(**options), print)

    return fit_tables


@pytest.fixture
def transform_dataset():
    """Return a function that encodes new tables with the serialized schema of a dataset."""

    def transform_tables(dataset, edges, nodes=None, **options):
        state = json.loads(json.dumps(dataset.schema.to_state(), allow_nan=False))
        return encode_tables(Schema.from_state(state), read(edges, nodes), ReadOptions(**options))

    return transform_tables


@pytest.fixture
def ring():
    """Return a function that builds a ring graph's edge table and a node table of `columns`."""

    def make_ring(**columns):
        ids = np.arange(len(next(iter(columns.values()))))
        edges = pl.DataFrame({"source": ids, "target": np.roll(ids, 1)})
        return edges, pl.DataFrame({"id": ids, **columns})

    return make_ring
