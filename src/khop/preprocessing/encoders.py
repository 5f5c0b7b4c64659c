"""Encoders of feature columns, one per column kind. None of them uses the labels.

To add a kind, subclass `ColumnEncoder` and list the class in `ENCODER_TYPES`.
"""

import re
from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated, ClassVar, Self, TypeAlias

import numpy as np
import polars as pl
from scipy import sparse

from khop.io.limits import MAX_MAGNITUDE
from khop.io.numbers import NULL_MARKERS, is_currency, nullify_missing
from khop.io.table import format_count, quote_value
from khop.io.text import is_short_and_all
from khop.preprocessing import time_units
from khop.preprocessing.column import CELL_REMEDY, Column
from khop.preprocessing.dates import DAY, YEAR, is_date
from khop.preprocessing.literals import LIST, is_vector_item, split_vectors, unwrap_lists
from khop.preprocessing.vocabulary import UNSPACED_SCRIPT, encode_multi_hot, fit_vocabulary
from khop.utils.state import Serializable

FeatureBlock: TypeAlias = np.ndarray | sparse.csr_array  # [num_rows, num_outputs]

CODE_NAME = re.compile(r"(?i:(^|[\W_])(id|key|code|zip|zipcode|postcode|type))$|[a-z]I[dD]$")
SERIAL_NAME = re.compile(r"(?i)(^|[\W_])(no|nr|num|number|serial|index|phone)\.?$")
MAX_Z_SCORE = 1e4  # A larger vector component could overflow a network's activations.
NOT_BOOLEAN_MESSAGE = "is neither true nor false. Correct or empty the cell."
NORMAL = NormalDist()
QUANTILE_LEVELS = [NORMAL.cdf(z / 4) for z in range(-16, 17)]


@dataclass
class ColumnEncoder(Serializable):
    """The base class. In subclasses, `add_indicator` appends a missing-value indicator."""

    name: ClassVar[str]  # The kind, as used by --kind and in saved models.
    column: Annotated[str, "column"]

    @staticmethod
    def matches(column: Column) -> bool:
        """Return whether type inference may select this encoder for `column`."""
        return True

    @classmethod
    def fit(cls, column: Column) -> Self:
        return cls(column.name)

    def transform(self, column: Column) -> FeatureBlock:
        raise NotImplementedError


@dataclass
class BooleanEncoder(ColumnEncoder):
    name = "boolean"
    add_indicator: Annotated[bool, "marks_gaps"]

    @staticmethod
    def matches(column: Column) -> bool:
        if column.values.dtype.is_nested():
            return False
        is_long_text = len(column.parsed.invalid_rows) and (column.text.str.len_bytes() > 20).any()
        return not (is_long_text or len(column.booleans.invalid_rows))

    @classmethod
    def fit(cls, column: Column) -> Self:
        column.reject_rows(column.booleans.invalid_rows, NOT_BOOLEAN_MESSAGE)
        return cls(column.name, has_nan(column.booleans.values))

    def transform(self, column: Column) -> FeatureBlock:
        values, invalid_rows, _ = column.booleans
        if not len(invalid_rows):
            return stack_outputs([values > 0.5], values, self.add_indicator)
        if len(column.parsed.invalid_rows):
            column.reject_rows(invalid_rows, NOT_BOOLEAN_MESSAGE)
        values = column.to_numbers()  # A count that was at most 1 in training may now exceed 1.
        return stack_outputs([values.clip(0, 1)], values, self.add_indicator)


@dataclass
class QuantileEncoder(ColumnEncoder):
    """Maps numbers to a standard normal by their quantiles, which is robust to outliers."""

    name = "number"
    add_indicator: Annotated[bool, "marks_gaps"]
    quantiles: Annotated[list[float], "knots"]
    z_scores: Annotated[list[float], "scores"]
    unit: Annotated[str, "unit"]
    is_duration: Annotated[bool | None, "is_duration"] = None  # None in older models.

    @staticmethod
    def matches(column: Column) -> bool:
        if column.values.dtype in (pl.Categorical, pl.Enum) or not column.is_numeric:
            return False
        is_code = CODE_NAME.search(column.name) and _is_integer_valued(column)
        return not (is_code or column.has_leading_zeros)

    @classmethod
    def fit(cls, column: Column) -> Self:
        remedy = "Write plain numbers in one unit, empty the cell, or use --kind COLUMN=category."
        values, unit = column.to_numbers(remedy), column.parsed.unit
        return cls(column.name, has_nan(values), *fit_quantiles(values), unit, column.is_duration)

    def transform(self, column: Column) -> FeatureBlock:
        z_scores = np.interp(values := self.parse(column), self.quantiles, self.z_scores)
        return stack_outputs([z_scores], values, self.add_indicator)

    def parse(self, column: Column) -> np.ndarray:
        """Return the numbers of `column` in the unit of training, with NaN for missing ones."""
        return self._parse_seconds(column) if self.is_duration else self._parse_numbers(column)

    def _parse_seconds(self, column: Column) -> np.ndarray:
        if column.values.dtype == pl.Duration:
            return column.to_numbers()
        if durations := column.durations or column.parse_durations(is_expected=True):
            column.reject_rows(durations.invalid_rows, f"is not a duration. {CELL_REMEDY}")
            return durations.values
        self._parse_numbers(column)  # Checks the unit.
        return time_units.convert_numeric_durations(column, self.quantiles)

    def _parse_numbers(self, column: Column) -> np.ndarray:
        values, unit = column.to_numbers(), column.parsed.unit
        if self.is_duration is False and column.is_duration:
            time_units.check_trained_on_seconds(column, self.quantiles)
        # A symbol that only one table has is formatting, except %: 25% may be written 25 or 0.25.
        is_formatting = not self.unit and is_currency(unit) if unit else self.unit != "%"
        if unit != self.unit and not is_formatting and not np.isnan(values).all():
            new, old = (repr(name) if name else "absent" for name in (unit, self.unit))
            cause = f"its unit is {new}, but was {old} in training."
            raise column.make_error(f"{cause} Convert the values.")
        return values


@dataclass
class TimestampEncoder(ColumnEncoder):
    """Encodes a timestamp by its quantile, and by sine and cosine of year, week and day."""

    name = "date"
    add_indicator: Annotated[bool, "marks_gaps"]
    quantiles: Annotated[list[float], "knots"]
    z_scores: Annotated[list[float], "scores"]
    periods: Annotated[list[float], "periods"]
    date_order: Annotated[str | None, "order"]
    convert_zones: Annotated[bool, "converts_zones"] = False  # Older models ignore zone names.

    @staticmethod
    def matches(column: Column) -> bool:
        if not column.is_text:
            return column.values.dtype in (pl.Date, pl.Datetime)
        return is_date(column.clean_text).sum() > column.clean_text.count() * 0.7

    @classmethod
    def fit(cls, column: Column) -> Self:
        seconds, date_order = column.to_timestamps()
        periods = [YEAR, 7 * DAY] + [DAY] * bool((seconds % DAY > 0).any())
        quantiles, z_scores = fit_quantiles(seconds)
        return cls(column.name, has_nan(seconds), quantiles, z_scores, periods, date_order, True)

    def transform(self, column: Column) -> FeatureBlock:
        seconds = self.parse(column)
        angles = (2 * np.pi * seconds / period for period in self.periods)
        cyclic = [function(angle) for angle in angles for function in (np.sin, np.cos)]
        z_scores = np.interp(seconds, self.quantiles, self.z_scores)
        return stack_outputs([z_scores, *cyclic], seconds, self.add_indicator)

    def parse(self, column: Column) -> np.ndarray:
        """Return the Unix times of `column`, with NaN for missing ones."""
        if not (column.values.dtype.is_temporal() or self.matches(column)) and column.is_numeric:
            return time_units.convert_numeric_dates(column, self.quantiles)
        return column.to_timestamps(self.date_order, self.convert_zones)[0]


@dataclass
class VectorEncoder(ColumnEncoder):
    """Centres an embedding, and scales all dimensions by one factor to preserve its geometry."""

    name = "vector"
    add_indicator: Annotated[bool, "marks_gaps"]
    mean: Annotated[list[float], "mean"]
    scale: Annotated[float, "scale"]

    @staticmethod
    def matches(column: Column) -> bool:
        if (sample := _sample_lists(column)) is None:
            return column.is_unbracketed_vector
        items = sample.explode().drop_nulls()
        is_valid = items.to_frame("item").select(is_vector_item(pl.col("item"))).to_series()
        items = items.filter(items.cast(pl.Float64, strict=False).is_not_null())
        is_integer = items.str.contains(r"^\d+$").all()
        # A few invalid items among floats are errors in a vector column, which `fit` reports.
        if not len(items) or is_valid.sum() < len(is_valid) * (1 if is_integer else 0.8):
            return False
        if column.values.dtype == pl.Array or not is_integer:
            return True
        # Lists of integers are token ids, unless they look like count vectors.
        return sample.list.len().n_unique() == 1 and sample.list.n_unique().sum() < len(items)

    @classmethod
    def fit(cls, column: Column) -> Self:
        matrix = parse_vectors(column)
        complete = matrix[~np.isnan(matrix).any(axis=1)]
        if not complete.size:
            return cls(column.name, False, [0.0] * matrix.shape[1], 1.0)
        scale = float(np.sqrt(complete.var(axis=0).mean())) or 1.0
        return cls(column.name, len(complete) < len(matrix), complete.mean(axis=0).tolist(), scale)

    def transform(self, column: Column) -> FeatureBlock:
        matrix = parse_vectors(column, len(self.mean))
        scaled = (matrix - self.mean) / self.scale
        scaled.clip(-MAX_Z_SCORE, MAX_Z_SCORE, out=scaled)
        return stack_outputs([scaled], matrix.sum(axis=1), self.add_indicator)


@dataclass
class MultiHotEncoder(ColumnEncoder):
    """Encodes a list such as `a|b|c` with one indicator per token."""

    name = "tokens"
    separator: Annotated[str, "separator"]
    vocabulary: Annotated[list[str], "tokens"]
    unwrap: Annotated[bool, "unwraps"] = False  # Older models hold `np.str_('a')` instead of `a`.

    @staticmethod
    def matches(column: Column) -> bool:
        return column.is_list or (not column.is_numeric and column.separator is not None)

    @classmethod
    def fit(cls, column: Column) -> Self:
        candidates = (char for char in "|;, " if column.text.str.contains(char, literal=True).any())
        separator = column.separator or next(candidates, "|")
        vocabulary, _ = fit_vocabulary(column.get_tokens(separator).list.unique().explode())
        return cls(column.name, separator, vocabulary, True)

    def transform(self, column: Column) -> FeatureBlock:
        tokens = column.get_tokens(self.separator, self.unwrap)
        block = encode_multi_hot(tokens, self.vocabulary)
        _note_unknown_values(column, block, tokens.list.len() > 0)
        return block


@dataclass
class IdentifierEncoder(ColumnEncoder):
    """Drops a column of names or serial numbers that are unique in nearly every row."""

    name = "identifier"

    @staticmethod
    def matches(column: Column) -> bool:
        if column.is_numeric and not _is_integer_valued(column):
            return False
        value_count = column.text.count()
        if value_count < 3 or column.keys.drop_nulls().n_unique() < 0.95 * value_count:
            return False
        if CODE_NAME.search(column.name) or SERIAL_NAME.search(column.name):
            return True
        if not column.is_numeric or column.has_leading_zeros:
            return not _is_free_text(column)
        values = np.sort(column.parsed.values[~np.isnan(column.parsed.values)])
        return bool(len(values) >= 20 and values[0] in (0, 1) and (np.diff(values) == 1).all())

    def transform(self, column: Column) -> FeatureBlock:
        return np.zeros((len(column.values), 0), dtype=bool)


@dataclass
class TfidfEncoder(ColumnEncoder):
    """Encodes text as L2-normalized TF-IDF of words and, if it is short, character n-grams."""

    name = "text"
    use_ngrams: Annotated[bool, "pieces"]
    vocabulary: Annotated[list[str], "terms"]
    idf: Annotated[list[float], "weights"]

    @staticmethod
    def matches(column: Column) -> bool:
        distinct = column.text.drop_nulls().unique()
        is_long = distinct.str.count_matches(r"\s+").sum() >= 4 * len(distinct)
        is_varied = len(distinct) > column.text.count() / 2 or (is_long and len(distinct) > 20)
        return is_varied and _is_free_text(column)

    @classmethod
    def fit(cls, column: Column) -> Self:
        use_ngrams = column.text.str.len_chars().sum() < 100 * column.text.count()
        vocabulary, counts = fit_vocabulary(column.get_terms(use_ngrams).explode())
        idf = 1 + np.log(len(column.text) / counts)
        return cls(column.name, use_ngrams, vocabulary, idf.round(3).tolist())

    def transform(self, column: Column) -> FeatureBlock:
        block = encode_multi_hot(column.get_terms(self.use_ngrams), self.vocabulary)
        block.data *= np.array(self.idf)[block.indices]
        block.data /= np.repeat(np.sqrt(block.power(2).sum(axis=1)), np.diff(block.indptr))
        return block


@dataclass
class OneHotEncoder(ColumnEncoder):
    """Encodes one indicator per category ("" is missing). Rare and unseen values give zeros."""

    name = "category"
    categories: Annotated[list[str], "values"]

    @classmethod
    def fit(cls, column: Column) -> Self:
        keys = nullify_missing(column.keys, NULL_MARKERS).fill_null("")
        distinct = keys.filter(~keys.str.ends_with(".")).unique()
        return cls(column.name, fit_vocabulary(_strip_periods(keys, distinct))[0])

    def transform(self, column: Column) -> FeatureBlock:
        keys = nullify_missing(column.keys, NULL_MARKERS).fill_null("")
        keys = _strip_periods(keys, pl.Series(self.categories, dtype=pl.String))
        # A spreadsheet may have removed a code's leading zeros since training.
        padded = {code.lstrip("0") or "0": code for code in self.categories if code.isdecimal()}
        padded = {code: padded[code] for code in padded.keys() - self.categories}
        block = encode_multi_hot(keys.replace(padded) if padded else keys, self.categories)
        _note_unknown_values(column, block, keys != "")
        return block


# The keys are column kinds. Type inference selects the first encoder that matches a column.
ENCODER_TYPES: dict[str, type[ColumnEncoder]] = {
    encoder.name: encoder
    for encoder in (
        *(BooleanEncoder, TimestampEncoder, VectorEncoder, MultiHotEncoder),
        *(IdentifierEncoder, QuantileEncoder, TfidfEncoder, OneHotEncoder),
    )
}


def _strip_periods(keys: pl.Series, categories: pl.Series) -> pl.Series:
    """Replace `oslo.` by `oslo`, if only the latter is in `categories`."""
    if is_short_and_all(keys, lambda key: key[-1:] != ".") or not keys.str.ends_with(".").any():
        return keys
    stripped, categories = keys.str.replace(r"(\p{L}{3})\.$", "${1}"), categories.implode()
    return stripped.zip_with(stripped.is_in(categories) & ~keys.is_in(categories), keys)


def _sample_lists(column: Column) -> pl.Series | None:
    """Return the first values of `column` as lists of strings, or None unless most are lists."""
    head = column.with_values(column.values.drop_nulls().head(200))
    if head.values.dtype.is_nested():
        return head.to_lists()
    if not column.is_text:
        return None
    text = head.clean_text.drop_nulls()
    lists = text.filter(unwrap_lists(text).str.contains(LIST))
    return split_vectors(lists) if 2 * len(lists) > len(text) else None


def _note_unknown_values(column: Column, block: sparse.csr_array, has_value: pl.Series) -> None:
    rows = np.flatnonzero(has_value.fill_null(False).to_numpy() & (np.diff(block.indptr) == 0))
    if len(rows) > len(has_value) / 20:
        count, first = format_count(len(rows), "row"), quote_value(column.text[int(rows[0])])
        column.add_note(f"rare or unseen values in {count}, first {first}.")


def _is_integer_valued(column: Column) -> bool:
    return not (np.floor(column.parsed.values) < column.parsed.values).any()


def _is_free_text(column: Column) -> bool:
    has_several_words = column.text.str.contains(rf"\S\s+\S|{UNSPACED_SCRIPT}{{2}}")
    return has_several_words.sum() > column.text.count() / 4


def has_nan(values: np.ndarray) -> bool:
    return bool(np.isnan(values).any())


def stack_outputs(outputs: list[np.ndarray], values: np.ndarray, add_indicator: bool) -> np.ndarray:
    """Concatenate `outputs`, zeroed where `values` is NaN, and the optional missing indicator."""
    is_missing = np.isnan(values)
    block = np.column_stack(outputs + [is_missing] * add_indicator)
    if is_missing.any():
        block[is_missing, : block.shape[1] - add_indicator] = 0
    return block if block.dtype == bool else block.astype(np.float32)


def fit_quantiles(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Return quantiles of `values` and their z-scores, which define a piecewise linear map."""
    values = np.sort(values[~np.isnan(values)])
    if not len(values):
        return [0.0], [0.0]
    quantiles = np.unique(values[[0, *(int(level * len(values)) for level in QUANTILE_LEVELS), -1]])
    ranks = values.searchsorted(quantiles) + values.searchsorted(quantiles, "right")
    z_scores = np.array([NORMAL.inv_cdf(rank) for rank in ranks / (2 * len(values))])
    if np.count_nonzero(values) < len(values) / 2:  # Preserve sparsity: 0 maps to 0.
        z_scores -= z_scores[quantiles == 0]
    return quantiles.tolist(), z_scores.round(6).tolist()


def _split_items(column: Column) -> pl.Series:
    is_nested = column.values.dtype.is_nested()
    lists = column.to_lists() if is_nested else split_vectors(column.clean_text)
    # Only items that are not plain numbers need the costlier check.
    if lists.explode().drop_nulls().cast(pl.Float64, strict=False).has_nulls():
        column.check_not_abbreviated()
        is_invalid = ~lists.list.eval(is_vector_item(pl.element())).list.all()
        remedy = "Write it as [0.5, 1.5], or empty the cell."
        column.reject_rows(is_invalid, f"is not a list of numbers. {remedy}")
    return lists


def parse_vectors(column: Column, width: int | None = None) -> np.ndarray:
    """Parse `column` as float64 [num_rows, width], with NaN rows for missing values."""
    dtype = column.values.dtype
    is_numeric = isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric()
    lists = column.values if is_numeric else _split_items(column)
    lists = lists.cast(pl.List(pl.Float64), strict=False)
    lengths = lists.list.len().fill_null(0).to_numpy()
    width = width or int(np.bincount(lengths[lengths > 0], minlength=1).argmax())  # The mode.
    message = f"is not a list of {width} numbers like the others. Use one length for all vectors."
    column.reject_rows((lengths > 0) & (lengths != width), message)
    matrix = np.full((len(lists), width), np.nan)
    if lengths.any():
        matrix[lengths > 0] = lists.filter(lengths > 0).explode().to_numpy().reshape(-1, width)
    message = f"holds infinity, or a number beyond {MAX_MAGNITUDE:g}. Correct it."
    is_too_large = (matrix > MAX_MAGNITUDE) | (matrix < -MAX_MAGNITUDE)
    column.reject_rows(np.flatnonzero(is_too_large.any(axis=1)), message)
    return matrix
