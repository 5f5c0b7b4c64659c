"""Choosing a table's key by comparing its columns with the ids that another table refers to."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from khop.errors import DataError
from khop.io.table import Table, normalize_name
from khop.io.text import to_text
from khop.preprocessing.factorize import to_nfc
from khop.tables.columns import find_first_column, find_index_columns, is_row_counter
from khop.tables.node_types import KNOWN_NOUNS, get_entity_noun, is_id_name, is_role_name

ChunkReader = Callable[[], Iterable[Table]]
"""A function that iterates over all chunks of a table."""

HEAD_ROWS, SAMPLE_ROWS = 64, 20_000
MIN_SAMPLE_MATCHES = 50
MIN_UNIQUE_RATIO = 0.9  # A key may have a few duplicates, which the join then reports.
NON_INTEGER_PATTERN = r"^[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?$"
NON_KEY_NAME = re.compile(
    r"(.* )?(rank|ranking|order|position|score|value|count|age)|row( ?id)?|(f|x|feat|feature) ?\d*"
)


@dataclass(frozen=True)
class ForeignKeys:
    """The columns that refer to a key, such as the endpoints of an edge table."""

    table: Table
    columns: Sequence[str]
    read_chunks: ChunkReader | None = None

    @cached_property
    def sample(self) -> pl.Series:
        return normalize_ids(_sample_rows(self.table.frame[name]) for name in self.columns)

    @cached_property
    def ids(self) -> pl.Series:
        ids = pl.Series(dtype=pl.String)
        positions = [self.table.columns.index(name) for name in self.columns]
        for chunk in self.read_chunks() if self.read_chunks else [self.table]:
            ids = pl.concat([ids, normalize_ids(map(chunk.frame.to_series, positions))]).unique()
        return ids


@dataclass(frozen=True)
class _KeyMatch:
    """The overlap between one candidate key column and the referenced ids."""

    name: str
    count: int
    distinct_count: int
    is_complete: bool
    is_unique: bool


def infer_key(
    table: Table,
    references: ForeignKeys,
    preferred: Sequence[str] = ("id",),
    excluded: Collection[str | None] = (),
    read_chunks: ChunkReader | None = None,
) -> str:
    """Return the column of `table` that `references` refer to. Raise if it is ambiguous.

    The default is the first of `preferred` that the table has, else its first column that is not an
    index. `excluded` columns have another role.
    """
    if table.key_columns:
        return table.key_columns[0]
    indices = [name for name in find_index_columns(table) if name not in excluded]
    regular = [name for name in table.columns if name not in excluded and name not in indices]
    named = find_first_column(table, *preferred)
    default = named or next(iter([*regular, *indices]), table.columns[0])
    candidates = _list_candidates(table, default, regular, indices)
    if len(candidates) > 1:
        candidates = _filter_candidates(table, candidates, references.sample, bool(read_chunks))
    if not candidates:
        return default if named or is_id_name(default) or not indices else indices[-1]
    if candidates == [default] and default not in indices:
        return default

    names = list(dict.fromkeys([default, *candidates]))
    chunks = [[c.frame[n] for n in names] for c in (read_chunks() if read_chunks else [table])]
    columns = {name: [chunk[i] for chunk in chunks] for i, name in enumerate(names)}
    matches = {name: _match_column(name, columns[name], references.ids) for name in names}
    key = _KeySelector(table, references, matches, indices, default, bool(named)).select_key()
    if key in indices and not matches[key].is_complete:
        _check_index_base(table, key, normalize_ids(columns[key]), references)
    return key


def _list_candidates(
    table: Table, default: str, regular: list[str], indices: list[str]
) -> list[str]:
    """Return the columns whose first rows could be ids, except indices that copy a column."""
    head = table.frame.head(HEAD_ROWS)
    text_dtypes, allowed = (pl.String, pl.Categorical, pl.Enum), {*regular, *indices} - {default}
    columns = [column for column in head if column.name in allowed]
    columns = [c for c in columns if c.dtype.is_numeric() or c.dtype in text_dtypes]
    candidates = [default]
    if columns and head.height:
        # Process all columns in one call, since a table may have thousands.
        texts = pl.concat([c if c.dtype == pl.String else c.cast(pl.String) for c in columns])
        is_id = (~texts.str.contains(NON_INTEGER_PATTERN)).fill_null(False).to_numpy()
        id_ratios = is_id.reshape(len(columns), -1).mean(axis=1)
        for column, id_ratio in zip(columns, id_ratios, strict=True):
            if id_ratio >= 0.5 and column.n_unique() >= MIN_UNIQUE_RATIO * head.height:
                candidates.append(column.name)
    for name in set(indices) & set(candidates[1:]):
        index = table.frame[name]
        others = (table.frame[other] for other in candidates if other not in indices)
        if any(index.equals(other) for other in others):
            candidates.remove(name)
    return candidates


def _filter_candidates(
    table: Table, candidates: list[str], referenced: pl.Series, is_partial: bool
) -> list[str]:
    """Return the `candidates` whose sampled values overlap or resemble the `referenced` ids."""
    samples = {name: normalize_ids([_sample_rows(table.frame[name])]) for name in candidates}
    counts = {name: ids.is_in(referenced.implode()).sum() for name, ids in samples.items()}
    best = max(counts.values())
    matching = [name for name in candidates if 10 * counts[name] > best]
    if not is_partial and (best >= MIN_SAMPLE_MATCHES or table.frame.height <= SAMPLE_ROWS):
        return matching
    # First chunks and small samples may share no id, so compare the format of the ids.
    patterns = _collect_id_formats(referenced).implode()
    similar = [n for n in candidates if _collect_id_formats(samples[n]).is_in(patterns).any()]
    key_names = [name for name in similar if is_id_name(name) or name in table.index_columns]
    return [name for name in candidates if name in (*matching, *(key_names or similar))]


def _collect_id_formats(ids: pl.Series) -> pl.Series:
    return ids.str.replace_all(r"\d+", "0").str.replace_all(r"\p{L}+", "a").unique()


def _sample_rows(values: pl.Series) -> pl.Series:
    return values.sample(SAMPLE_ROWS, seed=0) if len(values) > SAMPLE_ROWS else values


def normalize_ids(columns: Iterable[pl.Series]) -> pl.Series:
    """Return the distinct ids in `columns`, lowercased and with `007` and `7.0` mapped to `7`."""
    distinct = (c if c.dtype.is_nested() or c.dtype == pl.Object else c.unique() for c in columns)
    ids = pl.concat([to_text(column).alias("id") for column in distinct]).drop_nulls()
    ids = to_nfc(ids).str.to_lowercase()
    if not (ids.str.starts_with("0") & (ids != "0") | ids.str.ends_with(".0")).any():
        return ids.unique()
    return ids.str.replace(r"^0*(\d+?)(?:\.0+)?$", "${1}").unique()


def _match_column(name: str, chunks: list[pl.Series], referenced: pl.Series) -> _KeyMatch:
    ids = normalize_ids(chunks)
    count = int(ids.is_in(referenced.implode()).sum())
    is_unique = len(ids) >= MIN_UNIQUE_RATIO * sum(map(len, chunks))
    return _KeyMatch(name, count, len(ids), count == len(referenced), is_unique)


@dataclass(frozen=True)
class _KeySelector:
    table: Table
    references: ForeignKeys
    matches: dict[str, _KeyMatch]
    indices: list[str]
    default: str
    is_default_named: bool

    def select_key(self) -> str:
        """Return the best non-index column, unless an index column matches the ids better."""
        column, index = self._select_regular(), self._select_index()
        if not column or not index:
            return next((match.name for match in (column, index) if match), self.default)
        is_named = self.is_default_named and column.name == self.default
        has_key_name = is_named or self._score_name(column.name) > 1
        if self.is_default_named and self.default in self.indices and index.count >= column.count:
            return index.name  # The model was fitted with the index as its key.
        can_repeat = len(self.table.columns) - len(self.indices) == 2  # (id, label) pairs.
        if not (column.is_unique or can_repeat or is_named) and 2 * column.count < index.count:
            return index.name
        is_mostly_referenced = index.count >= MIN_UNIQUE_RATIO * index.distinct_count
        if index.is_complete and not column.is_complete:
            if is_named and column.is_unique:
                raise self._build_error(column, index)
            if column.is_unique or is_mostly_referenced or not has_key_name:
                return index.name
        if 2 * column.count < min(index.count, column.distinct_count) and not is_named:
            return index.name
        if has_key_name or (column.is_complete and not index.is_complete):
            return column.name
        if self._score_name(column.name) == 0 or not column.is_unique:
            return index.name
        has_counter = column.name == self.default and is_row_counter(self.table.frame[index.name])
        if column.count > 2 * index.count or (has_counter and column.is_complete):
            return column.name
        raise self._build_error(index, column)

    def _select_index(self) -> _KeyMatch | None:
        """Return the best index column. Ties go to the last, the oldest in a re-saved file."""
        matches = [self.matches[name] for name in reversed(self.indices) if name in self.matches]
        matches = [match for match in matches if match.count and match.is_unique]
        return max(matches, key=lambda match: match.count, default=None)

    def _select_regular(self) -> _KeyMatch | None:
        matches = [match for match in self.matches.values() if match.name not in self.indices]
        default = next((match for match in matches if match.name == self.default), None)
        alternatives = [match for match in matches if match is not default and match.is_unique]
        other = max(alternatives, key=lambda m: (m.count, self._score_name(m.name)), default=None)
        if not default or not other or not other.count or other.count < default.count:
            return default or other
        default_score, other_score = self._score_name(default.name), self._score_name(other.name)
        if not default.is_unique and other.is_complete and other_score > 1:
            return other
        if other.count == default.count:
            frame = self.table.frame
            if frame[other.name].equals(frame[default.name]):
                return default
            is_numbered = not self.table.has_header and is_row_counter(frame[default.name])
            if is_numbered and other.is_complete and not self.is_default_named:
                raise self._build_error(default, other)
            noun = get_entity_noun(other.name)
            if self.is_default_named and default.is_unique and noun == "node":
                raise self._build_error(default, other)
            if other_score <= default_score:
                return default
            # `operator_id` may be the key, or refer to another table with as many rows.
            is_foreign = (default_score, other_score) == (1, 2) and noun not in KNOWN_NOUNS
            if other_score > 2 if self.is_default_named else is_foreign and default.is_unique:
                raise self._build_error(default, other)
            return default if self.is_default_named else other
        if 2 * other.count < min(len(self.references.ids), other.distinct_count):
            return default  # A column of integers holds some ids by chance.
        is_far_better = other.count > 2 * default.count or not default.is_unique
        if not self.is_default_named and (is_far_better or other_score > max(default_score, 1)):
            return other
        if is_far_better or other.is_complete or other_score > 1:
            raise self._build_error(default, other)
        return default

    def _score_name(self, name: str) -> int:
        """Return 3 for an endpoint's `name`, 2 for a key's, 0 for a measurement's, else 1."""
        noun = get_entity_noun(name)
        if NON_KEY_NAME.fullmatch(normalize_name(name)):
            return 0
        if noun and name != self.default and is_role_name(name):
            return 1  # `parent_id` refers to another row.
        if noun and noun in map(get_entity_noun, self.references.columns):
            return 3
        return 2 if is_id_name(name) else 1

    def _build_error(self, first: _KeyMatch, second: _KeyMatch) -> DataError:
        names = first.name, second.name
        labels = [repr(name) + " (the row index)" * (name in self.indices) for name in names]
        return DataError(
            f"The key is ambiguous. Column {labels[1]} of {self.table.name} holds "
            f"{second.count:,} of the {len(self.references.ids):,} ids in "
            f"{self.references.table.name}, and column {labels[0]} holds {first.count:,}. "
            "Name the key with --id, or remove the other column."
        )


def _check_index_base(table: Table, key: str, index: pl.Series, references: ForeignKeys) -> None:
    """Raise if `index` and the referenced ids are off by one: pandas counts from 0, R from 1."""
    rows, ids = (values.cast(pl.Int64, strict=False).sort() for values in (index, references.ids))
    if rows.has_nulls() or ids.has_nulls() or {rows[0], ids[0]} != {0, 1}:
        return
    if rows[-1] - rows[0] == len(rows) - 1 == ids[-1] - ids[0]:
        raise table.make_error(
            f"this row index runs from {rows[0]} to {rows[-1]:,}, but the ids in "
            f"{references.table.name} run from {ids[0]} to {ids[-1]:,}. Add a column named id.",
            key,
        )
