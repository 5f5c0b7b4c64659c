import numpy as np
import polars as pl
import pytest

import khop
from khop.data.encoding import encode_tables, fit_tables
from khop.io.numbers import nullify_missing
from khop.io.text import MAX_SHORT_ROWS, to_text
from khop.options.tables import TableOptions
from khop.preprocessing.column import to_keys
from khop.preprocessing.factorize import to_nfc


def test_fast_paths_for_long_columns_give_equal_results(monkeypatch):
    rng, size = np.random.default_rng(0), 600
    spellings = {
        "price": ["$1,200.50", "$3", "n/a", None, "$17.25"],
        "colour": ["Red", "red ", "BLUE", None],
        "code": ["007", "7", "12.5"],
        "label": ["yes", "No", None],
    }
    nodes = pl.DataFrame(
        {name: rng.choice(values, size).tolist() for name, values in spellings.items()}
    )
    data = khop.read(pl.DataFrame({"source": [0], "target": [1]}), nodes.with_row_index("id"))
    expected = fit_tables(data, TableOptions(label="label"))
    monkeypatch.setattr("khop.preprocessing.column.MIN_SAMPLED_ROWS", 1)
    monkeypatch.setattr("khop.preprocessing.features.MIN_PARALLEL_ROWS", 1)
    actual = fit_tables(data, TableOptions(label="label"))
    assert actual.schema.to_state() == expected.schema.to_state()
    for dataset in actual, encode_tables(expected.schema, data):
        assert (dataset.graph.nodes.features.dense == expected.graph.nodes.features.dense).all()
        assert (dataset.examples.targets[0].values == expected.examples.targets[0].values).all()


@pytest.mark.parametrize("normalize", [to_text, to_keys, to_nfc, nullify_missing])
def test_fast_paths_for_short_columns_give_equal_results(normalize):
    for value in "red", "Red", "CO", "3.0", "", " a", "a\xa0", "a\x1f", "N/A", "miſſing", "e\u0301":
        short, long = (pl.Series([value, None] * size) for size in (1, MAX_SHORT_ROWS))
        assert normalize(short).equals(normalize(long)[:2]), value
