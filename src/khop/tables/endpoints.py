"""Inferring the source and target columns of an edge table."""

import re
from collections.abc import Mapping
from typing import Any

import polars as pl

from khop.errors import OptionError
from khop.io.header import ENDPOINT_NAMES
from khop.io.table import Table, format_values, normalize_name, quote_value
from khop.io.text import to_text
from khop.options.values import format_flag, to_string_list
from khop.preprocessing.dates import is_date
from khop.tables.columns import find_index_columns, find_option_columns, is_row_counter
from khop.tables.node_types import get_entity_noun, is_id_name, is_role_name

NOUN_SUFFIX = "(node|user|account|address|name|entity)?"
TRIPLE_ENDPOINT_NAMES = ("subject", "object"), ("subj", "obj")
ROW_ID_NAME = re.compile(r"((edge|row|link|transaction|interaction|rating|event|record) ?)?id|row")
ATTRIBUTE_NAME = re.compile(
    r"(edge ?)?(weight|rating|score|count|value|amount|time|timestamp|date|datetime|split)(:float)?"
    r"|(rel|relation|relationship|predicate|edge ?(type|label)) ?(type|id|name)?(:token)?"
)
PARENT_NAME = re.compile(r"(parent|manager|boss|supervisor|reports ?to|(in ?)?reply ?to) ?(id)?")
SAMPLE_ROWS, TUPLE_SAMPLE_ROWS = 20_000, 20
MIN_ENTITIES_PER_RELATION = 3


def infer_endpoints(edges: Table, options: Any) -> tuple[str, str]:
    """Return the columns that `options.source` and `options.target` name, or infer them."""
    source, target = (find_option_columns(options, n, [edges]) for n in ("source", "target"))
    ignored = filter(None, map(edges.find_column, to_string_list(options.ignore)))
    reserved = {name: "--ignore" for name in ignored if name not in source + target}
    for option in "edge_features", "weight", "relation":
        names = find_option_columns(options, option, [edges])
        reserved |= dict.fromkeys(names, format_flag(option))
    return resolve_endpoints(edges, source, target, reserved=reserved)


def resolve_endpoints(
    edges: Table, source: list[str], target: list[str], *, reserved: Mapping[str, str] | None = None
) -> tuple[str, str]:
    """Fill in an empty `source` or `target` by conventional name, else by position.

    `reserved` maps each column that has another role to the option that gave it that role.
    """
    reserved = reserved or {}
    if len(edges.columns) < 2:
        raise edges.make_error(
            f"edges need two columns, but there is only {format_values(edges.columns)}. "
            "Separate the two endpoints with a comma, a tab or spaces."
        )
    if source and source == target:
        raise OptionError(f"--source and --target both name {source[0]!r}. Name two columns.")
    if edges.key_columns:
        source, target = source or [edges.key_columns[0]], target or [edges.key_columns[1]]
    if not source and not target:
        edges.check_header()
    if not (source and target):
        source, target = _infer_endpoints(edges, source, target, reserved)
    _check_not_tuples(edges, source[0])
    for endpoint, name in ("source", source[0]), ("target", target[0]):
        if reserved.get(name, "--ignore") != "--ignore":
            raise OptionError(
                f"Column {name!r} of {edges.name} is the {endpoint} of the edges, so it cannot "
                f"also be given to {reserved[name]}. Give it one role."
            )
    return source[0], target[0]


def _check_not_tuples(edges: Table, source: str) -> None:
    """Raise if the rows of `edges` are printed tuples, which give ids such as `(1` and `2)`."""
    first, last = (edges.frame[n].head(TUPLE_SAMPLE_ROWS) for n in (source, edges.columns[-1]))
    if not len(first) or not first.dtype == last.dtype == pl.String:
        return
    has_opening_bracket = all(re.fullmatch(r"\s*[(\[][^)\]]*", text or "") for text in first)
    if has_opening_bracket and last.str.contains(r"[)\]]\s*$").all():
        raise edges.make_error("its rows are printed tuples or lists. Remove their brackets.")


def _infer_endpoints(
    edges: Table, source: list[str], target: list[str], reserved: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    unused = [name for name in edges.columns if name not in reserved]
    for words in *ENDPOINT_NAMES, *TRIPLE_ENDPOINT_NAMES:
        patterns = (re.compile(f"[ ~]?{word} ?{NOUN_SUFFIX} ?(id)?") for word in words)
        sources, targets = ([n for n in unused if p.fullmatch(normalize_name(n))] for p in patterns)
        if sources and targets:
            source = source or [name for name in sources + targets if name not in target]
            return source, target or [name for name in targets + sources if name != source[0]]
    columns = _list_candidate_endpoints(edges, unused if len(unused) > 1 else edges.columns)
    if len(columns) > 2 and not target and source in ([], columns[:1]):
        columns = _drop_relation_column(edges, columns)
    source = source or [name for name in columns if name not in target]
    return source, target or [name for name in columns if name != source[0]]


def _list_candidate_endpoints(edges: Table, columns: list[str]) -> list[str]:
    """Return two or more `columns`, using indices, row ids and attributes only as a fallback."""
    if not edges.has_header:
        is_indexed = len(columns) > 2 and is_row_counter(edges.frame[columns[0]])
        return columns[1:] if is_indexed and _have_shared_ids(edges, *columns[1:3]) else columns
    indices = [name for name in find_index_columns(edges) if name in columns]
    attributes = [name for name in columns if ATTRIBUTE_NAME.fullmatch(normalize_name(name))]
    others = [name for name in columns if name not in (*indices, *attributes)]
    if len(others) > 2 and (parent := _find_parent_column(edges, others)):
        return [others[0], parent]
    if len(others) > 2 and ROW_ID_NAME.fullmatch(normalize_name(others[0])):
        return others[1:] if edges.frame[others[0]].is_unique().all() else others
    if len(others) > 1:
        return others
    if len(indices) > 1 and not edges.frame[indices[-2]].is_unique().all():
        return indices[-2:]  # The two levels of a stacked matrix.
    # An index with duplicates may hold source ids. A unique index is probably a row number.
    is_repeated = bool(indices) and not edges.frame[indices[-1]].is_unique().all()
    is_target_only = bool(others) and normalize_name(others[0]) in dict(ENDPOINT_NAMES).values()
    indices.reverse()
    fallbacks = indices + attributes if is_repeated or is_target_only else attributes + indices
    return sorted([*others, *fallbacks][:2], key=columns.index)


def _find_parent_column(edges: Table, columns: list[str]) -> str | None:
    """Return the parent column if `columns` form a hierarchy such as `id,name,parent_id`."""
    key, *others = columns
    parent = next((name for name in others if PARENT_NAME.fullmatch(normalize_name(name))), None)
    has_nested_column = any(edges.frame[name].dtype.is_nested() for name in columns)
    if normalize_name(key) != "id" or not parent or has_nested_column:
        return None
    for name in set(others) - {parent}:
        is_endpoint_name = get_entity_noun(name) and (is_id_name(name) or is_role_name(name))
        if is_endpoint_name or _have_shared_ids(edges, name, parent):
            return None
    ids, parents = (to_text(edges.frame[name]).drop_nulls() for name in (key, parent))
    return parent if 2 * parents.is_in(ids.implode()).sum() > len(parents) else None


def _drop_relation_column(edges: Table, columns: list[str]) -> list[str]:
    """Return `columns` without the second if the rows are (subject, relation, object) triples."""
    names = columns[:3]
    if is_id_name(names[1]) or any(edges.frame[name].dtype.is_nested() for name in names):
        return columns
    step = 1 + edges.frame.height // SAMPLE_ROWS
    samples = (to_text(edges.frame[name].gather_every(step)) for name in names)
    first, middle, last = (sample.drop_nulls().unique() for sample in samples)
    if not len(last) or len(middle) > len(last) or is_date(last).any():
        return columns
    is_middle_separate = not middle.is_in(first.implode()).any()
    has_few_values = MIN_ENTITIES_PER_RELATION * len(middle) <= len(last)
    if _is_mostly_numeric(last):  # Counts and ratings can equal integer ids by chance.
        are_integers = not last.str.contains(".", literal=True).any()
        is_plausible = are_integers and (has_few_values or not _is_mostly_numeric(middle))
        is_shared = is_plausible and _have_shared_ids(edges, names[0], names[2])
        is_certain, is_possible = is_shared and not _is_mostly_numeric(middle), is_shared
    else:
        is_certain = last.is_in(first.implode()).any() and is_middle_separate
        is_possible = is_middle_separate and not _is_mostly_numeric(middle)
        is_possible &= not last.str.contains(r"\s\S+\s").any()  # Free text is not an id.
    if is_certain:
        return [columns[0], *columns[2:]]
    if is_possible and has_few_values:
        raise edges.make_error(
            f"column {names[1]!r} has few distinct values, such as {quote_value(middle.min())}, so "
            f"the rows may be (subject, relation, object) triples. Pass --relation {names[1]} or "
            f"--target {names[2]} if they are, and --target {names[1]} if they are not."
        )
    return columns


def _have_shared_ids(edges: Table, first_column: str, second_column: str) -> bool:
    """Return whether most distinct values of each of the two columns occur in the other."""
    first, second = (to_text(edges.frame[name].unique()) for name in (first_column, second_column))
    return 2 * first.is_in(second.implode()).sum() > max(len(first), len(second))


def _is_mostly_numeric(values: pl.Series) -> bool:
    return 2 * values.str.contains(r"^[-+]?[\d.,]+([eE][-+]?\d+)?$").sum() > len(values)
