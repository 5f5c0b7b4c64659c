"""Inference of the column that says when each row of a table came into existence."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import numpy as np
import polars as pl

from khop.io.numbers import nullify_missing
from khop.io.table import Table, format_values
from khop.io.text import to_text
from khop.options.tables import ReadOptions
from khop.preprocessing.dates import DAY, is_date
from khop.tables.columns import list_data_columns
from khop.tables.database.names import get_stem, get_table_nouns
from khop.tables.database.schema import ForeignKey
from khop.tables.database.times import SERIAL_RANGE, read_times
from khop.tables.node_types import split_name

SAMPLE_ROWS = 200
MAX_LATE_FRACTION = 0.2  # Of the rows, those whose time may exceed its bound by more than a day.
MIN_MODIFICATION_DAYS = 10  # Times on fewer distinct days are those of bulk loads.
DATE_WORDS = {"date", "datetime", "timestamp", "datum", "fecha", "ts"}
TIME_WORDS = DATE_WORDS | {"time", "day", "month", "when", "epoch", "unix", "dat", "dt"}
PREPOSITIONS = {"at", "on"}  # These end the name of a time, unlike in `price_at_purchase`.
FILLER_WORDS = TIME_WORDS | PREPOSITIONS | {"of", "utc", "gmt", "local", "ms", "key", "id", "event"}
JOINED_NAME = re.compile(r"(?<=...)(?<!up)(?<!candi)(?<!vali)(?=(date|datetime|timestamp)$)")
# A row exists long after a birth, and long before its expiry.
EXCLUDED_NAME = re.compile(
    r"birth|\b(do[bd]|born|bday|death|died|founded|limit|last|latest|next|current|until|due|to|till)\b"
    r"|deadline|delet|expir|matur|estimat|expect"
    r"|\b(load|etl|sync|ingest|export)|geburt|naissance|nacimiento|nascimento"
)
YEAR_NAME = re.compile(r"((fiscal|financial|report(ing)?|school|tax) )?year|season")
MODIFICATION_NAME = re.compile(r"updat|modif|\bedit|\bchang")
INSERTION_NAME = re.compile(r"creat(ed?|ion)|inserted")
CREATION_NAME = re.compile(
    r"creat|insert|\badded|sign(ed)? ?up|regist|join|enrol|\bhire|\bopen|placed|posted|publish"
    r"|submit|issue|occur|record|logged|since|first|purchase|order|transact|book|originat"
)
START_NAME = re.compile(r"start|begin|from|sent|pickup|depart|admi[st]|check ?in|launch|releas")
OUTCOME_NAME = re.compile(
    r"ship|deliver|clos|cancel|churn|\bend|finish|complet|resolv|return|refund|paid|approv|requir"
    r"|terminat|\bleft|discharg|arriv|drop ?off|check ?out|renew|convert|verif|confirm"
    r"|unsubscri|deactiv|disabl|suspen|banned|archiv|\b(exit|won|lost|default)|receipt|commit"
)
UNPARSED_DATE = (
    r"(^|[^\d.])(19|20)\d\d(\d{4}[^\d.]|\d{8}|[^\d.])|[^\d.](19|20)\d\d$|\d-[A-Za-z]{3}-\d"
)
SUFFIX = re.compile(r"\w?(ed|ment|ion|ing|al)?|c?ation|ption")
# Unix times in any unit from 1973 to 2100, dates such as 20240131, and Julian days.
TIME_RANGES = [(1e8 * 1000**n, 4.1e9 * 1000**n) for n in range(4)]
TIME_RANGES += [(1900_0101, 2100_0101), (1900e10, 2100e10), (2_415_000, 2_490_000)]


class TimeRank(IntEnum):
    """How strongly a column's name says that it dates the row."""

    EXCLUDED = 0
    MODIFICATION = 1  # `updated_at`.
    OUTCOME = 2  # `shipped_at` in orders.
    UNKNOWN = 3
    START = 4
    CREATION = 5  # `signup_date`.
    INSERTION = 6  # `created_at`.
    EVENT = 7  # `date`, or `order_date` in orders.


@dataclass
class TimeCandidates:
    """The columns of times in the table `name`. Names rank them, and values must agree."""

    name: str
    table: Table
    options: ReadOptions
    primary_key: list[str]
    foreign_keys: list[ForeignKey]
    is_leaf: bool
    """Whether the table only refers to others, as a table of events does."""
    compute_first_references: Callable[[], np.ndarray]
    """Returns the time of each row's first child, or NaN."""
    _times: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def ranks(self) -> dict[str, TimeRank]:
        columns = (c for c in list_data_columns(self.table) if holds_times(self.table.frame[c]))
        return {column: _rank_name(column, self.name) for column in columns}

    def select_column(self, notes: list[str]) -> str | None:
        """Return the time column, or None. Raise if there are several equal choices."""
        for rank in sorted(set(self.ranks.values()), reverse=True):
            if usable := self._list_usable(rank):
                if rank == TimeRank.EVENT:
                    inserted = self._list_usable(TimeRank.INSERTION)
                    usable += [c for c in inserted if self._is_alternative(c, usable[0])]
                return self._select_among(usable)
        # Parsing reports a malformed time column, which must not leave the table untimed.
        others = (c for c in list_data_columns(self.table) if c not in self.ranks)
        named = (c for c in others if _is_named_as_date(self.table.frame[c]))
        if column := next(
            (c for c in named if _rank_name(c, self.name) >= TimeRank.CREATION), None
        ):
            return column
        if column := next(filter(self._is_panel_year, list_data_columns(self.table)), None):
            return column
        if self.ranks and (self.is_leaf or max(self.ranks.values()) >= TimeRank.OUTCOME):
            notes.append(
                f"{self.table.name}: it has no time column, since none of "
                f"{format_values(list(self.ranks))} is when a row was created. To use one, pass "
                "--schema."
            )
        return None

    def _is_panel_year(self, column: str) -> bool:
        """Return whether each parent has a series of rows, with one for each year in `column`."""
        frame, keys = self.table.frame, [c for key in self.foreign_keys for c in key.columns]
        if not (keys and YEAR_NAME.fullmatch(" ".join(_split_words(column)))):
            return False
        years = to_text(frame[column]).cast(pl.Float64, strict=False)
        if years.has_nulls() or not years.is_between(1800, 2200).all():
            return False
        parents = frame.select(list(dict.fromkeys(keys)))
        return 2 * parents.n_unique() <= frame.height == parents.with_columns(years).n_unique()

    def _list_usable(self, rank: TimeRank) -> list[str]:
        return [c for c in self.ranks if self.ranks[c] == rank and self._is_usable(c, rank)]

    def _is_usable(self, column: str, rank: TimeRank) -> bool:
        values = self.table.frame[column]
        if rank == TimeRank.EXCLUDED or (len(values) and not values.count()):
            return False
        if rank >= TimeRank.CREATION:
            return True
        # A late time only delays an event, whereas its parent's time would reveal it too early.
        if rank == TimeRank.MODIFICATION:
            # The absence of a user's only profile would reveal that it changes later.
            is_one_to_one = any(key.columns == self.primary_key for key in self.foreign_keys)
            is_event = self.is_leaf and not is_one_to_one and not values.has_nulls()
            return is_event and self._count_days(column) >= MIN_MODIFICATION_DAYS
        if rank == TimeRank.OUTCOME and not self.foreign_keys:
            return False
        limit = {TimeRank.OUTCOME: 0, TimeRank.UNKNOWN: len(values) // 2}.get(rank, len(values))
        if values.null_count() > limit or np.isnan(self._get_times(column)).sum() > limit:
            return False
        return not _is_often_later(self._get_times(column), self.compute_first_references())

    def _is_alternative(self, inserted: str, event: str) -> bool:
        """Return whether rows are inserted on the day of the event, or often recorded later."""
        if self._is_same_day(inserted, event):
            return True
        is_bulk_load = 2 * self._count_days(inserted) < self._count_days(event)
        return not is_bulk_load and _is_often_later(*map(self._get_times, (inserted, event)))

    def _select_among(self, columns: list[str]) -> str:
        first, *others = columns
        if not others:
            return first
        if others := [column for column in others if not self._is_same_day(first, column)]:
            example = json.dumps({self.name: {"time_column": first}}, ensure_ascii=False)
            raise self.table.make_error(
                f"its time column could be any of {format_values([first, *others], 12)}. Choose "
                f"the one from which a row is known, or null, in a file for --schema, such as "
                f"{example}."
            )
        # Of a date and a timestamp on that date, the timestamp reveals the row no earlier.
        return max(columns, key=lambda column: np.nansum(self._get_times(column) % DAY))

    def _get_times(self, column: str) -> np.ndarray:
        if column not in self._times:
            self._times[column] = read_times(self.table, column, self.options)
        return self._times[column]

    def _count_days(self, column: str) -> int:
        return pl.Series(self._get_times(column) // DAY).drop_nans().n_unique()

    def _is_same_day(self, first: str, second: str) -> bool:
        days = [self._get_times(column) // DAY for column in (first, second)]
        return np.array_equal(days[0], days[1], equal_nan=True)


def _is_often_later(times: np.ndarray, bounds: np.ndarray) -> bool:
    delays = times - bounds
    is_late = delays[~np.isnan(delays)] > DAY
    return bool(is_late.sum() > MAX_LATE_FRACTION * len(is_late))


def _split_words(column: str) -> list[str]:
    return [part for word in split_name(column) for part in JOINED_NAME.sub(" ", word).split()]


def _rank_name(column: str, table_name: str) -> TimeRank:
    words = [word for word in _split_words(column) if word not in FILLER_WORDS]
    words = words[1:] if words and len(words[0]) == 1 else words  # As in `o_orderdate`.
    nouns = get_table_nouns(table_name)
    nouns += ("paid",) if "payment" in nouns else ()
    phrase = " ".join(w for w in words if not any(_share_root(get_stem(w), n) for n in nouns))
    if MODIFICATION_NAME.search(phrase):
        return TimeRank.MODIFICATION
    if EXCLUDED_NAME.search(phrase):
        return TimeRank.EXCLUDED
    if not phrase:
        return TimeRank.EVENT
    if INSERTION_NAME.fullmatch(phrase):
        return TimeRank.INSERTION
    if OUTCOME_NAME.search(phrase) and "membership" not in phrase:
        return TimeRank.OUTCOME
    if CREATION_NAME.search(phrase):
        return TimeRank.START if "first" in words else TimeRank.CREATION
    return TimeRank.START if START_NAME.search(phrase) else TimeRank.UNKNOWN


def _share_root(first: str, second: str) -> bool:
    """Return True for `shipped` and `shipment`, but not for `completed` and `complaint`."""
    length = len(os.path.commonprefix([first, second]))  # noqa: RUF071  (They are words.)
    are_suffixes = all(SUFFIX.fullmatch(word[length:]) for word in (first, second))
    return first == second or (length >= 4 and are_suffixes)


def _sample_text(values: pl.Series) -> pl.Series:
    """Return values from all parts of a column, which may start with placeholders."""
    values = values.drop_nulls()
    sample = values.gather_every(max(1, len(values) // SAMPLE_ROWS))
    return nullify_missing(to_text(sample)).drop_nulls()


def holds_times(values: pl.Series) -> bool:
    if values.dtype in (pl.Date, pl.Datetime):
        return True
    words = _split_words(values.name)
    is_named = not (TIME_WORDS.isdisjoint(words) and PREPOSITIONS.isdisjoint(words[-1:]))
    is_named = is_named or words in (["created"], ["t"])
    is_text = values.dtype in (pl.String, pl.Categorical, pl.Enum)
    if not (is_text or (is_named and values.dtype.is_numeric())):
        return False
    if not is_named and len(str(values.first(ignore_nulls=True))) < len("1/1/24"):
        return False  # This skips the sample for most columns of a wide table.
    sample = _sample_text(values)
    numbers = sample.cast(pl.Float64, strict=False)
    if is_named and numbers.count() and numbers.is_between(*SERIAL_RANGE, "none").all():
        return _rank_name(values.name, "") >= TimeRank.START  # `response_time` is a duration.
    counts = [numbers.is_between(*bounds).sum() for bounds in TIME_RANGES if is_named]
    return 2 * max([is_date(sample).sum(), *counts]) > len(sample)


def _is_named_as_date(values: pl.Series) -> bool:
    last_word = "".join(_split_words(values.name)[-1:])
    if not (values.dtype == pl.String or values.dtype.is_numeric()):
        return False
    if last_word == "time":  # It may also be a duration or a time of day.
        sample = _sample_text(values)
        return 2 * sample.str.contains(UNPARSED_DATE).sum() > len(sample)
    is_named = last_word in DATE_WORDS | {"at"}
    return is_named and (not len(values) or _sample_text(values).str.contains(r"\d").any())
