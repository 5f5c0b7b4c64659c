import numpy as np
import polars as pl
import pytest

from khop.preprocessing.factorize import MAX_SORTED_ROWS, MIN_SAMPLED_ROWS, factorize, get_indexer


@pytest.mark.parametrize("size", [100, 2 * MAX_SORTED_ROWS])
@pytest.mark.parametrize("cardinality", [1, 300, 10**9])  # 10**9 causes many hash collisions.
@pytest.mark.parametrize("dtype", [pl.String, pl.Int64])
@pytest.mark.parametrize("null_rows", [[], [7, 70]])
def test_codes_index_the_original_values(size, cardinality, dtype, null_rows):
    numbers = np.random.default_rng(0).integers(cardinality, size=size)
    values = pl.Series(numbers).cast(dtype).scatter(null_rows, None)
    codes, uniques = factorize(values)
    assert uniques.gather(codes).equals(values)
    assert len(uniques) == values.n_unique()


@pytest.mark.parametrize("repeats", [1, 2_000])  # The dict lookup, and the join.
def test_get_indexer_handles_unknown_null_and_decomposed_strings(repeats):
    values = pl.Series(["b", "x", None, "Zoe\u0308", "é"] * repeats)
    assert get_indexer(values, ["a", "Zo\xeb", "b"]).tolist() == [2, -1, -1, 1, -1] * repeats


def test_factorize_encodes_values_absent_from_the_sample():
    numbers = np.random.default_rng(0).integers(MIN_SAMPLED_ROWS, size=2 * MIN_SAMPLED_ROWS)
    values = pl.Series(numbers).cast(pl.String)
    codes, uniques = factorize(values)
    assert uniques.gather(codes).equals(values)
    assert uniques.is_unique().all()
