"""Inferring node types: what a column's name refers to, and whether an edge table has two types."""

import re
from collections.abc import Sequence
from pathlib import PurePath

import polars as pl

from khop.errors import OptionError
from khop.io.table import Table, format_count, normalize_name, quote_value
from khop.io.text import to_text
from khop.tables.columns import list_data_columns
from khop.tables.sources import Data

NODE_TABLE_ARGUMENTS = "source_nodes", "target_nodes"
MAX_SELF_LOOP_RATIO = 3  # Observed over expected self-loops, for independent ids.
ID_WORDS = {"id", "ids", "idx", "key", "uuid", "guid", "code", "no", "nr", "number", "name"}
NODE_NOUNS = {"node", "vertex", "entity", "nid", "vid", "pid", "cid"}
# Nouns of one group may refer to one id space, as `user_id` and `author_id` do.
ENTITY_GROUPS = (
    "user uid customer cust client member visitor buyer reader patient person people account "
    "author student employee player actor viewer listener shopper subscriber reviewer voter "
    "learner guest consumer cardholder researcher doctor teacher seller",
    "artist band",
    "item iid product prod sku asin isbn article movie film book song track video game app anime "
    "album recipe listing news paper publication document doc page post tweet question job ad "
    "stock",
    "place venue location poi business restaurant hotel store shop merchant vendor supplier "
    "company organization organisation institution brand",
    "drug compound chemical molecule medication",
    "gene protein",
    "disease diagnosis symptom",
    "tag keyword topic category genre hashtag skill word term ingredient",
    "course lesson exercise",
    "order basket cart invoice transaction session playlist",
    "group team club community project repo repository forum subreddit",
    "device",
    "card",
)
GROUP_BY_NOUN = {noun: index for index, nouns in enumerate(ENTITY_GROUPS) for noun in nouns.split()}
KNOWN_NOUNS = {"", *NODE_NOUNS, *GROUP_BY_NOUN}
# In a supply chain, one company is in several of these roles.
TRADE_ROLES = {"supplier", "vendor", "seller", "customer", "client", "buyer", "company"}
# These name an endpoint's role in the relation, and not its type.
ENDPOINT_ROLE = re.compile(
    r"source|target|src|dst|destination|from|to|head|tail|subject|object|start|end|left|right"
    r"|follow(er|ee|ed|ing)|friend|parent|child|sender|receiver|recipient|pay(er|ee)|call(er|ee)"
    r"|buyer|seller|cit(ing|ed)|trust(or|er|ee)|rate[re]|manager|partner|spouse|neighbou?r|other"
    r"|next|prev(ious)?|origin|winner|loser|lender|borrower|referr(er|ed)|mentor|mentee|[a-z]?"
)


def split_name(name: str) -> list[str]:
    """Split `name`, such as `userID`, `userid` or RecBole's `user_id:token`, into words."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r":token$", "", name))
    words = re.findall(r"[^\W\d]+", normalize_name(name))
    if words and words[-1].endswith("id") and words[-1][:-2] in {*GROUP_BY_NOUN, "node"}:
        return [*words[:-1], words[-1][:-2], "id"]
    return words


def get_entity_noun(name: str) -> str:
    """Return the singular noun in `name`: "customer" for `from_customer_id`, and "" for `id`."""
    noun = next((word for word in reversed(split_name(name)) if word not in ID_WORDS), "")
    forms = noun, noun.removesuffix("s"), re.sub(r"ies$", "y", noun)
    return next((form for form in forms if form in GROUP_BY_NOUN), forms[1])


def is_id_name(name: str) -> bool:
    """Return whether `name` denotes a key, as `node_id`, `key` and `user` do."""
    words, noun = split_name(name), get_entity_noun(name)
    if words[1:] == ["index"]:
        noun, words = words[0], words[:1]
    is_noun = len(words) == 1 and (noun in GROUP_BY_NOUN or noun in NODE_NOUNS)
    return is_noun or (bool(words) and words[-1] in ID_WORDS - {"no", "nr", "number"})


def is_role_name(name: str) -> bool:
    return bool(ENDPOINT_ROLE.fullmatch(get_entity_noun(name)))


def are_same_entity(first: str, second: str) -> bool:
    """Return whether `first` and `second` denote one node type, as `movie_id` and `item` do."""
    noun, other = map(get_entity_noun, (first, second))
    return bool(noun) and GROUP_BY_NOUN.get(noun, noun) == GROUP_BY_NOUN.get(other, other)


def are_different_entities(source: str, target: str) -> bool:
    """Return whether `source` and `target` denote two node types, as `user` and `item` do.

    Ambiguous names, such as `follower_id` and `followee_id`, give False.
    """
    groups = {GROUP_BY_NOUN.get(get_entity_noun(name)) for name in (source, target)}
    return None not in groups and len(groups) == 2


def infer_bipartite(data: Data, edges: Table, endpoints: tuple[str, str], directed: bool) -> bool:
    """Infer --bipartite from the node tables in `data` and the names and ids of `endpoints`."""
    if not data.tables.keys().isdisjoint(NODE_TABLE_ARGUMENTS):
        return not data.nodes
    node_types = [_find_node_type(table, endpoints) for table in data.nodes]
    is_role = any(map(is_role_name, endpoints))
    if not (are_different_entities(*endpoints) or (set(node_types) == {0, 1} and not is_role)):
        if data.nodes or directed or is_role or not _are_unrelated_id_names(endpoints):
            return False
        return _have_independent_ids(*(to_text(edges.frame[name]) for name in endpoints))
    if not data.nodes:
        return True
    # One table may list the nodes of both types, if no id refers to two nodes.
    source, target = (to_text(edges.frame[name]).unique().implode() for name in endpoints)
    if source.explode().is_in(target).any():
        return True
    keys = (to_text(table.frame[_get_key(table, endpoints)]) for table in data.nodes)
    lists_both = (ids.is_in(source).any() and ids.is_in(target).any() for ids in keys)
    return None not in node_types and not any(lists_both)


def group_node_tables(data: Data, endpoints: tuple[str, str]) -> list[tuple[Table, ...]]:
    """Return the node tables of the source nodes and the node tables of the target nodes."""
    groups = [[data.tables[name]] if name in data.tables else [] for name in NODE_TABLE_ARGUMENTS]
    for table in data.nodes:
        if (node_type := _find_node_type(table, endpoints)) is None:
            raise OptionError(
                f"Columns {' and '.join(map(quote_value, endpoints))} name two node types, and it "
                f"is ambiguous which one {table.name} describes. Give it as --source-nodes or "
                "--target-nodes instead of --nodes, or fit with --no-bipartite for one id space."
            )
        groups[node_type].append(table)
    return [tuple(group) for group in groups]


def _get_file_stem(table: Table) -> str:
    return PurePath(table.name).name.partition(".")[0]


def _get_key(table: Table, endpoints: tuple[str, str]) -> str:
    """Return the first unique column named `id` or like an endpoint, else the first column."""
    named = filter(None, map(table.find_column, ["id", *endpoints]))
    unique = (name for name in named if table.frame[name].n_unique() == table.frame.height)
    return next(unique, (list_data_columns(table) or table.columns)[0])


def _find_node_type(table: Table, endpoints: tuple[str, str]) -> int | None:
    """Return the index of the only endpoint that matches `table`'s key name or file name."""
    for name in _get_key(table, endpoints), _get_file_stem(table):
        node_types = [i for i, other in enumerate(endpoints) if are_same_entity(name, other)]
        if len(node_types) == 1:
            return node_types[0]
    return None


def _are_unrelated_id_names(endpoints: tuple[str, str]) -> bool:
    """Return whether `endpoints` are id columns of different nouns, as in `wine_id,dish_id`."""
    are_ids = all(split_name(name)[-1:] == ["id"] and get_entity_noun(name) for name in endpoints)
    return are_ids and not are_same_entity(*endpoints)


def _have_independent_ids(source: pl.Series, target: pl.Series) -> bool:
    """Return whether self-loops occur at the chance rate. In one id space, they are rarer."""
    pairs = pl.DataFrame({"source": source, "target": target}).unique()
    counts = [pairs[name].alias("id").value_counts() for name in pairs.columns]
    shared = counts[0].join(counts[1], on="id")
    expected = shared["count"].cast(float).dot(shared["count_right"].cast(float)) or 0
    expected /= max(len(pairs), 1)
    loop_count = (pairs["source"] == pairs["target"]).sum()
    is_chance = expected / MAX_SELF_LOOP_RATIO <= loop_count <= MAX_SELF_LOOP_RATIO * (expected + 1)
    return shared.is_empty() or is_chance


def have_different_types(endpoints: Sequence[str], nodes: Sequence[Table], keys: list[str]) -> bool:
    """Return whether `endpoints` name different entities, or each has its own node table."""
    nouns = set(map(get_entity_noun, endpoints))
    pairs = zip(keys, map(_get_file_stem, nodes), strict=True)
    table_nouns = {get_entity_noun(key) or get_entity_noun(stem) for key, stem in pairs}
    if nodes and nouns <= TRADE_ROLES and not table_nouns & (nouns - {"company"}):
        return False
    if are_different_entities(*endpoints):
        return True
    return len(nouns) == 2 and nouns <= table_nouns and not any(map(is_role_name, endpoints))


def check_disjoint_endpoints(edges: Table, endpoints: Sequence[str]) -> None:
    """Raise if an id occurs in both `endpoints` columns, which hold different node types."""
    sources, targets = (to_text(edges.frame[n].unique(maintain_order=True)) for n in endpoints)
    if len(shared := sources.filter(sources.is_in(targets.implode()))):
        # A store's edges hold node indices instead of ids, so show no example.
        example = "" if edges.key_columns else f", first {quote_value(shared[0])}"
        raise edges.make_error(
            f"columns {endpoints[0]!r} and {endpoints[1]!r} name different node types, but have "
            f"{format_count(len(shared), 'id')} in common{example}. Only `fit links` supports two "
            "node types; here each shared id would become one node. Prefix each type's ids "
            "in every table. If both columns do name one type, rename them source and target."
        )
