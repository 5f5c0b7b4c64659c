"""Parsing of numbers with decimal commas, thousands separators, currencies and units."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from khop.io.text import is_short_and_all

# Missing-value markers that software writes, and that are never a category or a class.
NULL_MARKERS = [
    *("n/a", "n.a.", "nan", "null", "?", "<na>", "\\n"),
    *("#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!"),
]
# In numeric and date columns, additional markers count as missing.
MISSING_MARKERS = [
    *NULL_MARKERS,
    *("na", "nat", "none", "nil", "missing", "unknown", "-", "--", "–", "—", ".", "0000-00-00"),
]
CURRENCY = r"\p{Sc}|\b(?:USD|EUR|GBP|JPY|CHF|CNY|INR|CAD|AUD|BRL)\b"
UNIT = r"%|°?\p{L}{1,3}\d?(?:/\p{L}+)?"
QUANTITY = rf"^(?:(?:{CURRENCY}) ?[\d.,]+|-?[\d.,]+ ?\p{{Sc}}|-?(?:[\d.,]+ |\d+[.,]\d+)(?:{UNIT}))$"
CLOCK = r"^([0-9]{1,9}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))?$"
NUMBER_START = re.compile(r"(?i)\s*[-+]?([\d.]|inf|nan)")
THOUSANDS_SEPARATORS = {".": ",", ",": "."}
NUMBER_PATTERNS = {
    mark: rf"^[-+]?(\d*|[1-9]\d{{0,2}}([{group} ']\d{{2,3}})*[{group} ']\d{{3}})"
    rf"([{mark}]\d*)?(e[-+]?\d+)?$"
    for mark, group in THOUSANDS_SEPARATORS.items()
}


class ParsedNumbers(NamedTuple):
    values: np.ndarray  # float64, with NaN in missing and invalid rows.
    invalid_rows: np.ndarray = np.zeros(0, np.int64)  # The indices of rows that failed to parse.
    unit: str = ""

    @classmethod
    def from_series(cls, values: pl.Series, text: pl.Series, unit: str = "") -> "ParsedNumbers":
        """Wrap `values`, which were parsed from `text` and are null where parsing failed."""
        if values.null_count() == text.null_count():
            return cls(values.to_numpy(), unit=unit)
        invalid_rows = (values.is_null() & text.is_not_null()).arg_true().to_numpy()
        return cls(values.to_numpy(), invalid_rows, unit)

    def gather(self, rows: np.ndarray | None) -> "ParsedNumbers":
        if rows is None:
            return self
        invalid_rows = np.flatnonzero(np.isin(rows, self.invalid_rows))
        return ParsedNumbers(self.values[rows], invalid_rows, self.unit)


def infer_decimal_mark(strings: Collection[str]) -> str | None:
    """Return the decimal mark that some of `strings` require, or None if neither or both are."""
    marked = [value.strip() for value in strings if re.search(r"\d[.,]\d", value)]
    patterns = {mark: re.compile(pattern) for mark, pattern in NUMBER_PATTERNS.items()}
    matches = {mark: set(filter(pattern.match, marked)) for mark, pattern in patterns.items()}
    marks = [mark for mark, other in THOUSANDS_SEPARATORS.items() if matches[mark] - matches[other]]
    return marks[0] if len(marks) == 1 else None


def parse_floats(columns: list[pl.Series], has_decimal_point: bool) -> dict[str, ParsedNumbers]:
    """Parse the string `columns` in one pass, omitting those with formatted or invalid values."""
    if not (columns := [s for s in columns if s.is_empty() or NUMBER_START.match(s[0] or "0")]):
        return {}
    strings = pl.concat(columns, rechunk=False)
    is_nonzero = strings.ne_missing("0")  # Most values of wide tables are 0, and need no parsing.
    text, indices = strings.filter(is_nonzero), is_nonzero.arg_true().to_numpy()
    parsed = text.cast(pl.Float64, strict=False)
    if not has_decimal_point:
        parsed = parsed.set(text.str.contains(".", literal=True).fill_null(False), None)
    values = np.zeros((len(columns), len(columns[0])))
    values.ravel()[indices], invalid_rows, _ = ParsedNumbers.from_series(parsed, text)
    is_valid = np.ones(len(columns), bool)
    is_valid[indices[invalid_rows] // max(len(columns[0]), 1)] = False
    return {columns[index].name: ParsedNumbers(values[index]) for index in np.flatnonzero(is_valid)}


def parse_formatted(text: pl.Series) -> dict[str, ParsedNumbers]:
    """Parse `text` once with each decimal mark."""
    strings = nullify_missing(text)
    text = strings.set(~strings.str.contains(r"(?i)[0-9０-９]|^[-+]?inf").fill_null(False), None)
    text = text.str.normalize("NFKC").str.replace_many(["−", "’"], ["-", "'"])
    text, currency = _strip_unit(text.str.strip_prefix("'"), rf"({CURRENCY})", 1)
    text, unit = _strip_unit(text, rf"\d ?({UNIT})$", text.count())
    text = _clock_to_seconds(text.str.to_lowercase())
    text = text.str.replace(r"^\((.+)\)$|^(.+)-$", "-${1}${2}")  # Accounting negatives.
    by_mark = {}
    for mark, pattern in NUMBER_PATTERNS.items():
        plain = text.str.replace_all(f"[{THOUSANDS_SEPARATORS[mark]} ']", "").str.replace(",", ".")
        is_valid = text.str.contains(pattern + "|^[-+]?inf(inity)?$").fill_null(False)
        values = plain.cast(pl.Float64, strict=False).set(~is_valid, None)
        by_mark[mark] = ParsedNumbers.from_series(values, strings, currency + unit)
    return by_mark


def is_currency(unit: str) -> bool:
    return pl.Series([unit]).str.contains(f"^({CURRENCY})$").all()


def nullify_missing(text: pl.Series, markers: list[str] = MISSING_MARKERS) -> pl.Series:
    marker_set = set(markers)
    if is_short_and_all(text, lambda value: value.casefold() not in marker_set):
        return text
    is_missing = text.str.contains(f"(?i)^({'|'.join(map(pl.escape_regex, markers))})$")
    return text.set(is_missing.fill_null(False), None) if is_missing.any() else text


def _strip_unit(text: pl.Series, pattern: str, min_count: int) -> tuple[pl.Series, str]:
    """Strip and return the unit matching `pattern`, if unique and in `min_count` values."""
    units = text.str.extract(pattern).drop_nulls()
    if units.n_unique() != 1 or len(units) < min_count:
        return text, ""
    return text.str.replace(f" ?{pl.escape_regex(units[0])} ?", ""), units[0]


def _clock_to_seconds(text: pl.Series) -> pl.Series:
    """Convert `H:MM[:SS]` to seconds, unless `text` mixes both forms: 59:30 may then be MM:SS."""
    is_clock = text.str.contains(CLOCK).all()
    if not is_clock or text.str.count_matches(":").drop_nulls().n_unique() != 1:
        return text
    hours, minutes, seconds = text.str.extract_groups(CLOCK).struct.unnest().cast(pl.Float64)
    total = (hours * 60 + minutes) * 60 + seconds.fill_null(0)
    return (total * 1000).round().cast(pl.Int64).cast(pl.String) + "e-3"  # Needs no decimal mark.
