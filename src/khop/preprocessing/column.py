"""A column of a table, with cached conversions to text, numbers, dates and lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.io.limits import MAX_MAGNITUDE
from khop.io.numbers import QUANTITY, ParsedNumbers, nullify_missing, parse_floats, parse_formatted
from khop.io.table import SAMPLE_SIZE, DecimalMarkConfidence, Table, quote_value
from khop.io.text import is_short_and_all, to_text
from khop.options.tables import ReadOptions
from khop.preprocessing.dates import DAY, parse_dates, parse_durations
from khop.preprocessing.factorize import MIN_SAMPLED_ROWS, factorize, get_indexer
from khop.preprocessing.literals import ELLIPSIS, FLOAT, LIST, LIST_START, unwrap_lists
from khop.preprocessing.vocabulary import extract_terms

BATCH_CELLS = 1 << 20
CELL_REMEDY = "Correct or empty the cell."
SPREADSHEET_TIME_DATE = -25_568 * DAY  # 1899-12-31
UNSUPPORTED_DTYPE_MESSAGE = "it holds neither text nor numbers. Convert it, or fit with --ignore."
TRUE_WORDS, FALSE_WORDS = ["true", "t", "yes", "y", "1"], ["false", "f", "no", "n", "0"]
BOOLEANS = dict.fromkeys(TRUE_WORDS, 1) | dict.fromkeys(FALSE_WORDS, 0)


@dataclass
class Column:
    table: Table
    values: pl.Series
    options: ReadOptions
    plain_numbers: ParsedNumbers | None = None  # Set by the batched parser, if it succeeded.
    notes: list[str] = field(default_factory=list)
    # Cached, because these costly conversions are needed by both `fit` and `transform`.
    _terms: dict[bool, pl.Series] = field(default_factory=dict, init=False)
    _tokens: dict[tuple[str, bool], pl.Series] = field(default_factory=dict, init=False)

    @property
    def name(self) -> str:
        return self.values.name

    @property
    def is_text(self) -> bool:
        return self.values.dtype == pl.String and not self.plain_numbers

    def with_values(self, values: pl.Series, numbers: ParsedNumbers | None = None) -> "Column":
        return Column(self.table, values, self.options, numbers, self.notes)

    def make_error(self, message: str, row: int | None = None) -> DataError:
        return self.table.make_error(message, self.name, row)

    def reject_rows(self, rows: np.ndarray | pl.Series, message: str) -> None:
        """Raise `DataError` with the first value in `rows` (indices or a mask), if any."""
        if isinstance(rows, pl.Series) and rows.dtype == pl.Boolean:
            rows = rows.arg_true()
        elif isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        if len(rows):
            row, other_count = int(rows[0]), len(rows) - 1
            value = "an empty cell" if self.text[row] is None else quote_value(self.text[row])
            suffix = f" (and {other_count:,} more)" if other_count else ""
            raise self.make_error(f"{value}{suffix} {message}", row)

    def add_note(self, message: str) -> None:
        self.notes.append(f"{self.table.name}, column {self.name!r}: {message}")

    @cached_property
    def text(self) -> pl.Series:
        if self.values.dtype in (pl.Object, pl.Binary):
            raise self.make_error(UNSUPPORTED_DTYPE_MESSAGE)
        return to_text(self.values)

    @cached_property
    def clean_text(self) -> pl.Series:
        """The values of `text`, with missing-value markers such as `n/a` replaced by null."""
        return nullify_missing(self.text)

    @cached_property
    def _factorized(self) -> tuple[np.ndarray | None, pl.Series]:
        """The `factorize` result of a long, low-cardinality column, or else (None, `text`)."""
        is_long = len(self.text) >= MIN_SAMPLED_ROWS
        if is_long and self.text.head(SAMPLE_SIZE).n_unique() <= SAMPLE_SIZE / 4:
            return factorize(self.text)
        return None, self.text

    @cached_property
    def keys(self) -> pl.Series:
        codes, strings = self._factorized
        keys = to_keys(strings)
        return keys if codes is None else keys.gather(codes).alias(self.name)

    @cached_property
    def parsed(self) -> ParsedNumbers:
        if self.plain_numbers:
            return self.plain_numbers
        dtype = self.values.dtype
        if dtype.is_integer() or dtype in (pl.Float64, pl.Boolean):
            return ParsedNumbers(self.values.to_numpy().astype(np.float64))
        if dtype.is_numeric() or dtype == pl.Null:
            return ParsedNumbers(self.values.cast(pl.Float64).to_numpy())
        if dtype == pl.Duration:
            return ParsedNumbers(self.values.dt.total_seconds(fractional=True).to_numpy())
        plain_numbers = parse_floats([self.text], self.table.has_decimal_point).get(self.text.name)
        return plain_numbers or self.durations or self._parse_formatted()

    @cached_property
    def durations(self) -> ParsedNumbers | None:
        """The values in seconds if they are strings such as `1 days 02:30:00`, or else None."""
        return self.parse_durations(is_expected=False)

    def parse_durations(self, *, is_expected: bool) -> ParsedNumbers | None:
        if not self.is_text:
            return None
        codes, strings = self._factorized
        strings = nullify_missing(strings)
        if (seconds := parse_durations(strings, is_expected=is_expected)) is None:
            return None
        return ParsedNumbers.from_series(seconds, strings).gather(codes)

    @property
    def is_duration(self) -> bool:
        return self.values.dtype == pl.Duration or self.durations is not None

    def _parse_formatted(self) -> ParsedNumbers:
        """Parse with the decimal mark that fails in fewer rows, or on a tie with the table's."""
        codes, strings = self._factorized
        by_mark = {mark: parsed.gather(codes) for mark, parsed in parse_formatted(strings).items()}
        point, comma = by_mark["."], by_mark[","]
        if len(point.invalid_rows) != len(comma.invalid_rows):
            return min(point, comma, key=lambda parsed: len(parsed.invalid_rows))
        default, confidence = by_mark[self.table.decimal], self.table.decimal_confidence
        is_uncertain = confidence in (
            DecimalMarkConfidence.DEFAULT,
            DecimalMarkConfidence.CONFLICTING,
        )
        if is_uncertain and 2 * len(point.invalid_rows) < self.text.count():
            # With Confidence.DEFAULT, reject only values that would need a thousands separator.
            magnitudes = abs(point.values), abs(comma.values)
            is_default = confidence == DecimalMarkConfidence.DEFAULT
            upper = abs(default.values) if is_default else np.fmax(*magnitudes)
            cause = "can be read with a decimal point or a decimal comma."
            remedy = "Pass --decimal point or --decimal comma."
            self.reject_rows(upper > np.fmin(*magnitudes), f"{cause} {remedy}")
        return default

    def to_numbers(self, remedy: str = CELL_REMEDY) -> np.ndarray:
        """Return float64 values, with NaN for missing ones. Invalid or infinite ones raise."""
        values, invalid_rows, _ = self.parsed
        self.reject_rows(invalid_rows, f"is not a number. {remedy}")
        self.reject_rows(np.isinf(values), f"is infinite. {CELL_REMEDY}")
        return values

    def to_bounded_numbers(self, remedy: str = CELL_REMEDY) -> np.ndarray:
        values = self.to_numbers(remedy)
        message = f"is beyond the limit of {MAX_MAGNITUDE:g}. Correct it, or scale the column down."
        self.reject_rows(abs(values) > MAX_MAGNITUDE, message)
        return values

    @cached_property
    def is_numeric(self) -> bool:
        """Whether this is a numeric column, possibly with a few invalid values to report."""
        values, invalid_rows, _ = self.parsed
        if not len(invalid_rows):
            return not np.isnan(values).all()
        values = values[~np.isnan(values)]
        distinct, words = np.unique(values), self.text.gather(invalid_rows).unique()
        units = words.filter(words.str.contains(QUANTITY)).str.replace_all(r"[-\d., ]", "")
        unit_count = len(units) if units.n_unique() <= 4 else 0  # Else codes, like `1234 AB`.
        cardinality = len(distinct) + unit_count
        if cardinality <= 12 and (distinct == distinct.round()).all():
            return len(invalid_rows) <= len(values) // 50
        if cardinality <= 12 and len(invalid_rows) >= len(values):
            return False
        return len(words) - unit_count <= 1 + cardinality // 4

    @cached_property
    def has_leading_zeros(self) -> bool:
        """Whether a value has leading zeros, like `007`, and so is a code and not a number."""
        if self.values.dtype.is_numeric():
            return False
        text = self.values if self.plain_numbers else self.text
        if plain := self.plain_numbers:  # Only integers can match.
            text = text.gather(np.flatnonzero(np.floor(plain.values) == plain.values))
        return text.str.contains(r"^0\d+$").any()

    @cached_property
    def booleans(self) -> ParsedNumbers:
        """The values as 1 for true and 0 for false."""
        first = self.text.first(ignore_nulls=True) if self.is_text else None
        # A column of words such as `yes` and `no` needs no costly attempt to parse numbers.
        is_word = isinstance(first, str) and first.isalpha() and first.lower() in BOOLEANS
        if is_word and not len((booleans := self._parse_boolean_words()).invalid_rows):
            return booleans
        values, invalid_rows, unit = self.parsed
        return self._parse_boolean_words() if len(invalid_rows) or unit else _to_booleans(values)

    def _parse_boolean_words(self) -> ParsedNumbers:
        words = nullify_missing(self.keys).str.to_lowercase()
        letters = set(words.filter(words.str.len_bytes() == 1).unique())
        # With both F and N, or both T and Y, the letters belong to some other code.
        is_code = letters >= set("fn") or letters >= set("ty")
        values = np.array([*BOOLEANS.values(), 2.0])[get_indexer(words, list(BOOLEANS))]
        return _to_booleans(np.where(words.is_null().to_numpy(), np.nan, values + 2 * is_code))

    def to_timestamps(
        self, default_order: str | None = None, convert_zones: bool = True
    ) -> tuple[np.ndarray, str | None]:
        """Return Unix timestamps in seconds, and the date order, or None if it is irrelevant."""
        if self.values.dtype in (pl.Date, pl.Datetime):
            return self.values.dt.epoch("ms").to_numpy() / 1000, None
        if self.values.dtype == pl.Time:  # Older models read a workbook's times as such dates.
            return self.parsed.values + SPREADSHEET_TIME_DATE, None
        candidates = parse_dates(text := self.clean_text, convert_zones)
        day_first, month_first = candidates.values()
        order = None
        if day_first.null_count() != month_first.null_count():
            order = min(candidates, key=lambda order: candidates[order].null_count())
        elif len(ambiguous := day_first.ne_missing(month_first).arg_true()):
            dotted_order = "day-first" if "." in text[ambiguous[0]][:3] else None
            if not (order := self.options.dates or default_order or dotted_order):
                cause = "can be read with the day or the month first."
                remedy = "Pass --dates day-first or --dates month-first."
                self.reject_rows(ambiguous, f"{cause} {remedy}")
        seconds = candidates[order] if order else day_first
        message = "is not a date like the others. Write it as 2024-01-31, or empty the cell."
        self.reject_rows(seconds.is_null() & text.is_not_null(), message)
        message = "has a time zone that is ambiguous or unknown. Write its offset, as in +05:30."
        self.reject_rows(seconds.is_nan(), message)
        return seconds.to_numpy(), order

    @cached_property
    def is_list(self) -> bool:
        """Whether the values are lists, or lists printed as text, such as `['a', 'b']`."""
        if not self.is_text:
            return self.values.dtype.is_nested()
        has_list = self.text.str.contains(LIST_START).any() and self._list_text.count() > 0
        return has_list and self._list_text.str.contains(LIST).all()

    @cached_property
    def _list_text(self) -> pl.Series:
        return unwrap_lists(self.clean_text)

    def check_not_abbreviated(self) -> None:
        cause = "is an array that was printed with '...' in place of most items."
        remedy = "Save the table as Parquet, or convert each array with .tolist() first."
        self.reject_rows(self.text.str.contains(ELLIPSIS), f"{cause} {remedy}")

    @cached_property
    def is_unbracketed_vector(self) -> bool:
        """Whether the values are vectors without brackets, such as `48.85, 2.35`."""
        if not self.is_text:
            return False
        is_row = self.text.str.contains(rf"^{FLOAT}([,;| ] *{FLOAT})+$").all()
        return is_row and self.text.str.contains(r"\..*\.").any() and not self.is_numeric

    def to_lists(self, separator: str = "|", unwrap: bool = True) -> pl.Series:
        """Split each value into strings. `unwrap` also accepts tuples and `np.str_('a')`."""
        if self.values.dtype.is_nested():
            lists = self.values.arr.to_list() if self.values.dtype == pl.Array else self.values
            if (inner := lists.clear().explode().dtype).is_nested():
                cause = "it holds lists of lists or records."
                raise self.make_error(f"{cause} Flatten it, or fit with --ignore.")
            if inner in (pl.Binary, pl.Duration):
                raise self.make_error(UNSUPPORTED_DTYPE_MESSAGE)
            items = lists.cast(pl.List(pl.String))
        elif self.is_list and (unwrap or self.text.str.contains(LIST).all()):
            self.check_not_abbreviated()
            text = self._list_text if unwrap else self.text
            # NumPy prints items with spaces between them, and Python with commas.
            unquoted = r"[^,\s\[\]][^,\[\]]*" if text.str.contains(",").any() else r"[^\s\[\]]+"
            items = text.str.extract_all(rf"""'[^']*'|"[^"]*"|{unquoted}""")
            items = items.list.eval(pl.element().str.strip_chars("'\""))
        else:
            items = self.text.str.normalize("NFC").str.split(separator)
        item = pl.element().str.strip_chars()
        return items.list.eval(item.filter(item != ""))

    def get_tokens(self, separator: str, unwrap: bool = True) -> pl.Series:
        """Return the result of `to_lists`, with each item normalized by `to_keys`."""
        if (key := (separator, unwrap)) not in self._tokens:
            keys = pl.element().map_batches(to_keys, pl.String, is_elementwise=True)
            lists = self.to_lists(separator, unwrap)
            is_normalized = self.values.dtype == pl.List(pl.Int64)  # Integers have one spelling.
            self._tokens[key] = lists if is_normalized else lists.list.eval(keys)
        return self._tokens[key]

    def get_terms(self, use_ngrams: bool) -> pl.Series:
        if use_ngrams not in self._terms:
            self._terms[use_ngrams] = extract_terms(self.text, use_ngrams)
        return self._terms[use_ngrams]

    @cached_property
    def separator(self) -> str | None:
        """The separator in values like `a|b|c`, or None unless the separated tokens recur."""
        if self.is_list:
            return "|"
        for separator in "|;,":
            if self.text.str.contains(separator, literal=True).any():
                lists = self.to_lists(separator).drop_nulls()
                is_single = lists.list.len() == 1
                joined = lists.filter(~is_single).explode()
                occurs_singly = joined.is_in(lists.filter(is_single).explode().implode())
                recurs = (occurs_singly | joined.is_duplicated()).sum() >= len(joined) / 2
                if len(joined) and recurs and (separator == "|" or occurs_singly.any()):
                    return separator
        return None


def _to_booleans(booleans: np.ndarray) -> ParsedNumbers:
    is_valid = (booleans == 0) | (booleans == 1) | np.isnan(booleans)
    return ParsedNumbers(booleans, np.flatnonzero(~is_valid))


def iter_columns(table: Table, names: Sequence[str], options: ReadOptions) -> Iterator[Column]:
    """Yield the columns `names` of `table`, parsing plain numbers in batches for speed."""
    batch_size = max(1, BATCH_CELLS // max(table.frame.height, 1))
    for start in range(0, len(names), batch_size):
        batch = [table.frame.get_column(name) for name in names[start : start + batch_size]]
        strings = [values for values in batch if values.dtype == pl.String]
        plain = parse_floats(strings, table.has_decimal_point)
        yield from (Column(table, values, options, plain.get(values.name)) for values in batch)


def read_column(table: Table, name: str | None, options: ReadOptions) -> Column:
    """Return the column `name` with its own decimal mark, or a column of nulls if it is None."""
    if name is None:
        nulls = pl.Series(dtype=pl.String).extend_constant(None, table.frame.height)
        return Column(table, nulls, options)
    table = table.resolve_decimal_mark([name], options.decimal, [])
    return next(iter_columns(table, [name], options))


def to_keys(text: pl.Series) -> pl.Series:
    """Normalize `Red` to `red` and `3.0` to `3`. Short codes keep their case: `Co` is not `CO`."""
    if is_short_and_all(text, lambda s: s.isascii() and s == s.lower() and not s.endswith(".0")):
        return text
    text = text.str.normalize("NFKC").str.replace(r"^(-?\d+)\.0$", "${1}")
    return text.zip_with(text.str.len_chars() < 3, text.str.to_lowercase())
