"""Inference of foreign keys. A name proposes a parent table, and the values must confirm it."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from khop.io.numbers import nullify_missing
from khop.io.table import Table, format_values
from khop.io.text import to_text
from khop.tables.columns import list_data_columns
from khop.tables.database.matching import align_keys, normalize_key
from khop.tables.database.names import (
    KEY_WORDS,
    NameMatch,
    get_table_nouns,
    match_name,
    parse_column_name,
)
from khop.tables.database.primary_keys import can_hold_keys
from khop.tables.database.schema import ForeignKey

MIN_CONTAINMENT = 0.9  # The fraction of a column's distinct values that its parent must have.
MIN_NAMED_CONTAINMENT = 0.5  # For a key whose name contains the parent's.
MIN_COVERED_KEYS = 20  # Fewer small integers equal all keys of some table by chance.
MAX_CHANCE = 1e-9  # The probability that integers which are not keys all match sparse keys.
HEAD_ROWS = 100
# Such a column is overwritten as events occur, so a link would reveal the future.
OVERWRITTEN_NAME = re.compile(r"last|latest|newest|recent|next|final|accepted")


@dataclass
class KeyColumn:
    """A column that may hold keys, with its distinct values."""

    table_name: str
    values: pl.Series

    @cached_property
    def distinct(self) -> pl.Series:
        values = self.values.unique()
        values = nullify_missing(to_text(values)) if values.dtype == pl.String else values
        values = normalize_key(values).drop_nulls().unique()
        return values.alias(self.values.name)

    @cached_property
    def is_text(self) -> bool:
        """Whether the values are words or codes, which do not match by chance as integers do."""
        if self.values.dtype.is_numeric():
            return False
        head = self.values.drop_nulls().head(HEAD_ROWS).cast(pl.String, strict=False).to_list()
        return 2 * sum(bool(re.search(r"[^-+.,\de]", text or "")) for text in head) > len(head)


@dataclass(frozen=True)
class _Reference:
    """The evidence that `child` refers to `parent`."""

    child: KeyColumn
    parent: KeyColumn
    name_match: NameMatch

    @cached_property
    def containment(self) -> float:
        values, keys = align_keys(self.child.distinct, self.parent.distinct)
        if values.dtype == pl.Int64:  # These stand for null unless they are keys.
            values = values.filter(
                ~values.is_in([0, -1]) | values.is_in(keys.implode()) | values.is_null()
            )
        return int(values.is_in(keys.implode()).sum()) / len(values) if len(values) else math.nan

    @property
    def is_named(self) -> bool:
        """Whether the name leaves no doubt, as that of `customer_id` does."""
        key_word = parse_column_name(self.child.values.name).key_word
        return self.name_match == NameMatch.EXACT and key_word in KEY_WORDS

    @property
    def name_distance(self) -> int:
        """The words that the table's name adds: `group_id` is nearer to auth_group than to
        auth_user_groups."""
        nouns = parse_column_name(self.child.values.name).nouns
        extra_nouns = set(get_table_nouns(self.parent.table_name)) - set(nouns)
        return max(len(extra_nouns), 1) if self.name_match == NameMatch.PARTIAL else 0

    def is_confirmed(self) -> bool:
        name = parse_column_name(self.child.values.name)
        if self.is_named:
            return self.containment != 0 or not len(self.parent.distinct)
        if self.name_match == NameMatch.NONE:
            are_texts = self.child.is_text and self.parent.is_text
            return (name.is_key or are_texts) and self._are_values_distinctive()
        if self.name_match == NameMatch.PARTIAL and name.key_word in KEY_WORDS:
            return self.containment >= MIN_NAMED_CONTAINMENT
        is_namesake = name.is_key and self.child.values.name == self.parent.values.name
        is_relation = name.words[-1] in ("to", "by", "of", "parent")  # As in `reports_to`.
        is_key = name.key_word in KEY_WORDS or is_namesake or is_relation
        return self.containment >= MIN_CONTAINMENT and (is_key or self._spans_keys())

    def _spans_keys(self) -> bool:
        """Return whether the values reach the upper half of the keys, unlike counts and flags."""
        values, keys = align_keys(self.child.distinct, self.parent.distinct)
        if keys.dtype != pl.Int64:
            return True
        return (values > 1).any() and 2 * (keys <= values.max()).sum() > len(keys)

    def _are_values_distinctive(self) -> bool:
        values, keys = self.child.distinct, self.parent.distinct
        if len(values) < 3 or MIN_CONTAINMENT * len(values) > len(keys):
            return False
        if values.dtype != keys.dtype or not self.containment >= MIN_CONTAINMENT:
            return False
        if values.dtype == pl.String:  # Grades and sizes are single letters too.
            return (values.str.len_chars() > 1).any()
        if len(values) == len(keys) >= MIN_COVERED_KEYS and self.containment == 1:
            return len(values) < self.child.values.count()  # Two row counters are unrelated.
        low, high = values.to_numpy().min().item(), values.to_numpy().max().item()
        density = keys.is_between(low, high).sum() / (high - low + 1)
        return density < 0.5 and density ** len(values) < MAX_CHANCE


def is_contained(child: KeyColumn, parent: KeyColumn) -> bool:
    return _Reference(child, parent, NameMatch.NONE).containment >= MIN_CONTAINMENT


def infer_foreign_keys(
    name: str, table: Table, primary_key: Sequence[str], parents: Sequence[KeyColumn]
) -> list[ForeignKey]:
    """Return the single-column foreign keys of table `name`. Raise if one is ambiguous."""
    own_keys = {parent.values.name for parent in parents if parent.table_name == name}
    has_text_keys = any(parent.is_text for parent in parents)
    choices: dict[str, list[KeyColumn]] = {}
    for column in list_data_columns(table, *own_keys):
        child, parsed = KeyColumn(name, table.frame[column]), parse_column_name(column)
        if any(map(OVERWRITTEN_NAME.fullmatch, parsed.words[:-1])):
            continue
        references = [
            _Reference(
                child, p, match_name(column, p.table_name, p.values.name, p.table_name == name)
            )
            for p in parents
        ]
        if [column] == primary_key:  # Only a one-to-one table's key refers to another table.
            references = [r for r in references if r.name_match >= NameMatch.PARTIAL]
        if not (parsed.is_key or (has_text_keys and child.values.dtype == pl.String)):
            references = [reference for reference in references if reference.name_match]
        if not (references and can_hold_keys(child.values)):
            continue
        if best := _select_best(table, references, [column] == primary_key):
            choices[column] = best
    for column, best in choices.items():
        if len(best) > 1:
            example = {name: {"foreign_keys": {c: p[0].table_name for c, p in choices.items()}}}
            options = format_values([f"{p.table_name}.{p.values.name}" for p in best], 12)
            raise table.make_error(
                f"it could refer to any of {options}. Choose one in a file for --schema, such as "
                f"{json.dumps(example, ensure_ascii=False)}.",
                column,
            )
    return [ForeignKey([c], p.table_name, [p.values.name]) for c, (p,) in choices.items()]


def infer_unconstrained_keys(
    name: str, table: Table, declared: Sequence[ForeignKey], parents: Sequence[KeyColumn]
) -> list[ForeignKey]:
    """Return the keys that table `name` lacks a constraint for, if name and values leave no doubt.

    Without its `order_id`, an item would have no time, and be visible at every cutoff.
    """
    excluded = [column for key in declared for column in key.columns]
    excluded += [parent.values.name for parent in parents if parent.table_name == name]
    keys = []
    for column in list_data_columns(table, *excluded):
        child = KeyColumn(name, table.frame[column])
        references = (
            _Reference(child, p, match_name(column, p.table_name, p.values.name, False))
            for p in parents
            if p.table_name != name
        )
        named = (r for r in references if r.is_named and can_hold_keys(child.values))
        matches = [r.parent for r in named if r.containment >= MIN_NAMED_CONTAINMENT]
        if len({parent.table_name for parent in matches}) == 1:
            keys.append(ForeignKey([column], matches[0].table_name, [matches[0].values.name]))
    return keys


def _select_best(table: Table, references: list[_Reference], is_primary: bool) -> list[KeyColumn]:
    """Return the parents with the best name and then the best containment."""
    for name_match in sorted(NameMatch, reverse=True):
        group = [reference for reference in references if reference.name_match == name_match]
        if confirmed := [reference for reference in group if reference.is_confirmed()]:
            distance = min(reference.name_distance for reference in confirmed)
            confirmed = [r for r in confirmed if r.name_distance == distance]
            containment = max(reference.containment for reference in confirmed)
            best = [r for r in confirmed if not r.containment < containment]  # NaN: no values.
            # Of one table's keys, prefer the column's namesake, and then the primary key.
            best.sort(key=lambda r: r.parent.values.name != r.child.values.name)
            return [*{r.parent.table_name: r.parent for r in reversed(best)}.values()][::-1]
        # A primary key that matches nothing may be an archive's, and is no reference.
        for reference in (r for r in group if r.is_named and not is_primary):
            child, parent = reference.child, reference.parent
            raise table.make_error(
                f"it is named after {parent.table_name!r}, but its values, such as "
                f"{format_values(child.distinct.sort().head(2).to_list())}, match none of "
                f"{parent.values.name!r} there, such as "
                f"{format_values(parent.distinct.sort().head(2).to_list())}. Write the ids alike "
                "in both tables, or declare the foreign keys with --schema.",
                child.values.name,
            )
    return []
