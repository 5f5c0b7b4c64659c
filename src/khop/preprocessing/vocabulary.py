"""Tokenization, vocabulary selection and sparse multi-hot encoding."""

import numpy as np
import polars as pl
from scipy import sparse

from khop.preprocessing.factorize import get_indexer

UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
MAX_UNPRUNED_TERMS, MAX_TERMS = 64, 16_384


def extract_terms(text: pl.Series, use_ngrams: bool) -> pl.Series:
    """Return the distinct words of each text and, if `use_ngrams`, their character 4-grams.

    Scripts without spaces between words give character unigrams and bigrams instead.
    """
    term = pl.col("term")
    frame = text.to_frame("term").select(term.str.normalize("NFKC").str.to_lowercase())
    frame = frame.with_row_index("row")
    words = frame.with_columns(term.str.extract_all(rf"[\w--{UNSPACED_SCRIPT}]+|\p{{So}}"))
    words = words.explode("term", empty_as_null=True)  # A text without words keeps its row.
    words = words.with_columns(term=" " + term + " ")  # Marks word boundaries in the n-grams.
    frames = [words, *_extract_ngrams(words, 4)] if use_ngrams else [words]
    if frame["term"].str.contains(UNSPACED_SCRIPT).any():
        runs = frame.with_columns(term.str.extract_all(f"{UNSPACED_SCRIPT}+")).explode("term")
        frames += _extract_ngrams(runs, 1) + _extract_ngrams(runs, 2)
    return pl.concat(frames).group_by("row").agg(term.drop_nulls().unique()).sort("row")["term"]


def _extract_ngrams(words: pl.DataFrame, n: int) -> list[pl.DataFrame]:
    """Return one frame of n-grams per offset, since slicing each would take quadratic time."""
    ngrams = (pl.col("term").str.slice(start).str.extract_all(f".{{{n}}}") for start in range(n))
    return [words.with_columns(expression).explode("term") for expression in ngrams]


def fit_vocabulary(terms: pl.Series) -> tuple[list[str], np.ndarray]:
    """Return the most frequent `terms`, sorted, and their counts. Singletons may be pruned."""
    counts = terms.drop_nulls().alias("term").value_counts()
    if len(counts) > MAX_UNPRUNED_TERMS:
        counts = counts.filter(pl.col("count") > 1)
    counts = counts.top_k(MAX_TERMS, by=["count", "term"]).sort("term")
    return counts["term"].to_list(), counts["count"].to_numpy()


def encode_multi_hot(values: pl.Series, vocabulary: list[str]) -> sparse.csr_array:
    """Encode strings or lists of strings as a float32 [len(values), len(vocabulary)] matrix."""
    pairs = values.to_frame("term").with_row_index("row")
    if values.dtype == pl.List:
        pairs = pairs.explode("term")
    indices = get_indexer(pairs["term"], vocabulary)
    is_known, indptr = indices >= 0, np.zeros(len(values) + 1, np.int32)
    np.bincount(pairs["row"].to_numpy()[is_known], minlength=len(values)).cumsum(out=indptr[1:])
    data = np.ones(indptr[-1], np.float32)
    matrix = sparse.csr_array((data, indices[is_known], indptr), (len(values), len(vocabulary)))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix
