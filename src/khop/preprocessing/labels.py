"""Label encoding, task inference, and the split column of the input."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Self

import numpy as np
import polars as pl

from khop.io.limits import MAX_CLASSES, get_table_byte_limit
from khop.io.numbers import MISSING_MARKERS, NULL_MARKERS, nullify_missing
from khop.io.table import Table, format_values, quote_value
from khop.preprocessing.column import Column
from khop.preprocessing.factorize import get_indexer
from khop.preprocessing.task_inference import infer_order_from_features, is_regression_target
from khop.preprocessing.vocabulary import encode_multi_hot
from khop.utils.state import Serializable

SPLIT_NAMES = {
    "train": ["train", "training"],
    "val": ["val", "valid", "validate", "validation", "dev"],
    "test": ["test", "testing"],
}
NO_LABELS_MESSAGE = "no training or validation row has a label. Add labels, or check the split."
COMPARISON = r"^(=?[<>≤≥≦≧⩽⩾＜＞]+=?|[=~≈])\s*"
OPEN_ENDED = r"^(\p{Sc}?\d[\d.,]*)\s*\+$"  # As in `10+`.
UPPER_BOUND, LOWER_BOUND = "^=?[<≤≦⩽＜]", "^=?[>≥≧⩾＞]"
MAX_DECIMAL_CLASSES = 20
MAX_SAMPLE_SIZE = 1 << 23
TEXT_DTYPES = (pl.String, pl.Categorical, pl.Enum)
DTYPES = {"text": pl.String, "integer": pl.Int64, "float": pl.Float64, "boolean": pl.Boolean}


@dataclass(frozen=True)
class Split:
    """One boolean mask per split. A row may be in no split."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray

    @classmethod
    def from_column(cls, column: Column) -> Self:
        values = nullify_missing(column.keys).str.to_lowercase()
        masks = [get_indexer(values, names) >= 0 for names in SPLIT_NAMES.values()]
        is_invalid = values.is_not_null().to_numpy() & ~np.any(masks, axis=0)
        remedy = "Correct or empty the cell; if this column is not a split, rename it or use"
        column.reject_rows(is_invalid, f"is not train, val or test. {remedy} --ignore.")
        return cls(*masks)

    def to_series(self) -> pl.Series:
        """Return the name of each row's split, or null."""
        codes = np.select([self.train, self.val, self.test], [0, 1, 2], 3)
        return pl.Series("split", [*SPLIT_NAMES, None]).gather(codes)

    def count_rows(self) -> dict[str, int]:
        return {name: int(getattr(self, name).sum()) for name in SPLIT_NAMES}

    def drop_test_rows(self, column: Column) -> Column:
        """Return the training and validation rows of `column`, so no test row adds a class."""
        table = replace(column.table, frame=column.values.to_frame())
        table = table.take(np.flatnonzero(self.train | self.val))
        return Column(table, table.frame.to_series(), column.options)


def is_split_column(categories: list[str]) -> bool:
    """Return whether `categories` are split names, which are useless as a feature."""
    values = set(categories) - {"", "NA"}
    splits = [names for names in SPLIT_NAMES.values() if not values.isdisjoint(names)]
    return len(splits) > 1 and values <= {name for names in splits for name in names}


@dataclass(frozen=True)
class LabelSample:
    """A label column and the dense features of the same rows, for task inference."""

    column: Column
    features: np.ndarray
    split: Split | None

    def infer_order(self) -> bool | None:
        """Return whether the features imply that the labels are ordinal, ignoring test rows."""
        column, rows = self.column, np.arange(len(self.features))
        if self.split:
            column = self.split.drop_test_rows(column)
            rows = rows[self.split.train | self.split.val]
        values = _parse_censoring(_nullify_missing(column))[0].parsed.values
        labelled = np.flatnonzero(~np.isnan(values))
        labelled = labelled[:: 1 + len(labelled) * self.features.shape[1] // MAX_SAMPLE_SIZE]
        return infer_order_from_features(values[labelled], self.features[rows[labelled]])


@dataclass(frozen=True)
class LabelEncoder(Serializable):
    """Maps a label column to class codes, multi-hot rows or regression targets, and back."""

    name: Annotated[str, "name"]
    task: Annotated[str, "task"]  # "classify", "multilabel" or "regress".
    classes: Annotated[list[str], "classes"] = field(default_factory=list)  # Original spellings.
    match: Annotated[str, "match"] = "text"  # Compare as "text", "number" or "truth" (boolean).
    dtype: Annotated[str, "dtype"] = "text"  # The original column's key in DTYPES.
    separator: Annotated[str, "separator"] = "|"

    @classmethod
    def fit(cls, column: Column, task: str | None, sample: LabelSample | None = None) -> Self:
        """Fit on `column`, which must exclude test rows. `task` is inferred if it is None."""
        original, column = column, _nullify_missing(column)
        if column is not original:
            null_markers = original.text.filter(column.text.is_null()).drop_nulls().unique().sort()
            column.add_note(f"{format_values(null_markers.to_list())} is read as unknown.")
        if not column.values.count() or not (column.is_list or column.text.count()):
            raise column.make_error(NO_LABELS_MESSAGE)
        if task == "regress" or (task is None and _is_regression_target(column, sample)):
            return cls(column.name, "regress")
        is_number = _is_numeric_label(column)
        separators = ("|",) if task == "classify" else ("|", ";", ",")
        if task == "multilabel" or (not is_number and column.separator in separators):
            separator = column.separator or "|"
            items = column.to_lists(separator).explode().drop_nulls().unique()
            if not len(items):
                raise column.make_error(NO_LABELS_MESSAGE)
            _check_class_count(column, len(items))
            label = cls(column.name, "multilabel", _sort_naturally(items), separator=separator)
        else:
            is_text = column.has_leading_zeros or column.values.dtype.is_temporal()
            match = "text" if is_text or len(column.booleans.invalid_rows) else "truth"
            if match == "text" and is_number and not (is_text or len(column.parsed.invalid_rows)):
                match = "number"
                column.to_numbers()  # Raises for infinite values.
            dtype = _get_dtype_name(column.values)
            label = cls(column.name, "classify", _find_classes(column, match), match, dtype)
        if markers := [name for name in label.classes if name.lower() in MISSING_MARKERS]:
            names = format_values(markers)
            column.add_note(f"{names} is read as a class. Empty the cells if it means unknown.")
        return label

    def check_multiple_classes(self, table: Table) -> None:
        if self.task == "classify" and len(self.classes) == 1:
            cause = f"every training and validation label is {quote_value(self.classes[0])}"
            remedy = "Label some rows of another class."
            raise table.make_error(f"{cause}, and an empty cell means unknown. {remedy}", self.name)

    def transform(self, column: Column) -> "Target":
        column = _nullify_missing(column, keep_na="NA" in self.classes)
        if self.task == "regress":
            column, censoring = _parse_censoring(column)
            remedy = "Correct or empty the cell, or use --task classify."
            numbers = column.to_bounded_numbers(remedy)
            return Target(self, numbers, ~np.isnan(numbers), censoring)
        if self.task == "multilabel":
            lists = column.to_lists(self.separator)
            if len(lists) * len(self.classes) > get_table_byte_limit():
                size = f"{len(self.classes):,} labels for each of {len(lists):,} rows"
                cause = f"{size} would take over a third of the memory."
                raise column.make_error(f"{cause} Merge rare labels.")
            multi_hot = encode_multi_hot(lists, self.classes).astype(bool).toarray()
            return Target(self, multi_hot, lists.is_not_null().to_numpy())
        if not column.values.count() and not column.text.count():  # Typical at prediction.
            codes = np.full(len(column.values), -1, np.int64)
            return Target(self, codes, codes >= 0)
        keys = _to_class_keys(column, self.match)
        classes = column.with_values(pl.Series(self.name, self.classes, pl.String))
        class_keys = _to_class_keys(classes, self.match)
        codes = get_indexer(keys.cast(pl.String), class_keys.cast(pl.String))
        return Target(self, codes.astype(np.int64), keys.is_not_null().to_numpy())

    def inverse_transform(self, values: np.ndarray) -> pl.Series:
        """Convert encoded `values` to labels, spelled as in the training table."""
        if self.task == "regress":
            return pl.Series(self.name, values)
        if self.task == "multilabel":
            names = np.array(self.classes, dtype=object)
            joined = [self.separator.join(names[row]) for row in values]
            return pl.Series(self.name, joined, pl.String)
        classes = pl.Series(self.name, self.classes, pl.String)
        classes = classes == "true" if self.dtype == "boolean" else classes.cast(DTYPES[self.dtype])
        return classes[pl.Series(values, dtype=pl.Int64).cast(pl.UInt32, strict=False)]  # -1: null.


@dataclass(frozen=True)
class Target:
    """The encoded values of one label, and the mask of the rows that are labelled."""

    label: LabelEncoder
    values: np.ndarray  # Class codes (-1: missing or unseen), multi-hot booleans or floats.
    is_labelled: np.ndarray
    # For regression, int8: -1 for an upper bound (`<2`), 1 for a lower bound, 0 for an exact value.
    censoring: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray | slice) -> "Target":
        censoring = None if self.censoring is None else self.censoring[rows]
        return Target(self.label, self.values[rows], self.is_labelled[rows], censoring)


def nullify_missing_labels(text: pl.Series, keep_na: bool | None = None) -> pl.Series:
    """Replace markers such as `n/a` by null. By default, keep `NA` if acronyms (`EU`) occur."""
    text = nullify_missing(text, NULL_MARKERS)
    if keep_na is None:
        keep_na = nullify_missing(text.unique()).str.contains("^[A-Z]{2,}$").any()
    return text if keep_na or not (text == "NA").any() else text.replace("NA", None)


def _nullify_missing(column: Column, keep_na: bool | None = None) -> Column:
    if column.values.dtype not in TEXT_DTYPES:
        return column
    text = nullify_missing_labels(column.text, keep_na)
    is_unchanged = text.count() == column.text.count()
    return column if is_unchanged else column.with_values(text, column.plain_numbers)


def _parse_censoring(column: Column) -> tuple[Column, np.ndarray]:
    """Return `column` without comparison signs such as `<`, and the `Target.censoring` codes."""
    censoring = np.zeros(len(column.values), np.int8)
    if column.values.dtype not in TEXT_DTYPES or column.plain_numbers:
        return column, censoring
    text = column.text.str.replace(OPEN_ENDED, ">=$1")
    has_sign = text.str.contains(COMPARISON + r"[-+−]?\p{Sc}?[.,]?\d").fill_null(False)
    if not has_sign.any():
        return column, censoring
    for pattern, direction in (UPPER_BOUND, -1), (LOWER_BOUND, 1):
        censoring[(has_sign & text.str.contains(pattern)).arg_true()] = direction
    return column.with_values(text.str.replace(COMPARISON, "").zip_with(has_sign, text)), censoring


def _is_numeric_label(column: Column) -> bool:
    return not column.is_list and column.is_numeric and not column.has_leading_zeros


def _is_regression_target(column: Column, sample: LabelSample | None) -> bool:
    """Return whether `column` is a regression target. Censored values (`>50K`) are ignored."""
    column, censoring = _parse_censoring(column)
    if not _is_numeric_label(column):
        return _is_mostly_decimal(column)
    values = column.parsed.values[censoring == 0]
    infer_order = sample.infer_order if sample else lambda: None
    return is_regression_target(column.name, values[~np.isnan(values)], infer_order)


def _is_mostly_decimal(column: Column) -> bool:
    """Return whether most values of `column` are non-integer numbers of high cardinality."""
    if column.values.dtype not in TEXT_DTYPES or column.has_leading_zeros:
        return False
    values = column.parsed.values
    decimals = values[np.isfinite(values) & (values != values.round())]
    distinct_count = len(np.unique(decimals))
    is_continuous = distinct_count > max(MAX_DECIMAL_CLASSES, len(decimals) / 5)
    return is_continuous and 2 * len(decimals) >= column.text.count()


def _find_classes(column: Column, match: str) -> list[str]:
    """Return the most frequent spelling of each class in `column`, sorted."""
    pairs = pl.DataFrame({"key": _to_class_keys(column, match), "text": column.text})
    counts = pairs.drop_nulls("text").group_by("key", "text").len()
    spellings = counts.sort("key", -pl.col("len").cast(int), "text")
    if len(null_markers := spellings.filter(pl.col("key").is_null())["text"]):
        column.add_note(f"{format_values(null_markers.to_list())} is read as unknown.")
    spellings = spellings.drop_nulls()
    is_first = spellings["key"].is_first_distinct()
    _check_class_count(column, int(is_first.sum()))
    if len(variants := spellings["text"].filter(~is_first)):
        column.add_note(f"{format_values(list(variants))} is read as another spelling of a class.")
    classes = spellings["text"].filter(is_first)
    return _sort_naturally(classes) if match == "text" else classes.to_list()


def _check_class_count(column: Column, num_classes: int) -> None:
    if num_classes > MAX_CLASSES:
        cause = f"it has {num_classes:,} classes, and the limit is {MAX_CLASSES:,}."
        raise column.make_error(f"{cause} Merge rare classes, or use --task regress for numbers.")


def _to_class_keys(column: Column, match: str) -> pl.Series:
    """Convert `column` to keys that are equal within a class, and null for missing labels."""
    if match == "text":
        return column.keys
    if column.values.dtype in (pl.Float16, pl.Float32):  # Via text, so that 0.1 stays 0.1.
        column = column.with_values(column.text.cast(pl.Float64))
    values, invalid_rows, _ = column.parsed if match == "number" else column.booleans
    values = values + 0.0  # Copies, and turns -0.0 into 0.0.
    values[invalid_rows] = np.inf  # Not missing, but equal to no class.
    return pl.Series(values, nan_to_null=True)


def _sort_naturally(names: pl.Series) -> list[str]:
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else np.inf, name))


def _get_dtype_name(values: pl.Series) -> str:
    if values.dtype.is_integer():
        fits_int64 = values.cast(pl.Int64, strict=False).count() == values.count()
        return "integer" if fits_int64 else "text"
    if values.dtype.is_float():
        return "float"
    return "boolean" if values.dtype == pl.Boolean else "text"
