"""What the names of tables and columns say about keys."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from khop.tables.node_types import split_name

KEY_WORDS = {"id", "key", "uuid", "guid", "pk", "fk", "sk"}
# These also occur in names of plain attributes, such as `zip_code` and `number`.
CODE_WORDS = {"code", "no", "nr", "nbr", "num", "number", "ref"}
NATURAL_KEYS = {"sku", "isbn", "asin", "ean", "upc", "vin", "iata", "ticker", "symbol", "username"}
QUANTITY_WORDS = {"is", "has", "was", "n", "num", "nb", "count", "total", "per", "max", "min"}
TABLE_AFFIXES = {"tbl", "tb", "t", "table", "dbo", "dim", "fact", "fct", "stg", "raw", "dataset"}
IRREGULAR_PLURALS = {"people": "person", "children": "child", "indices": "index"}
_USERS, _STAFF = "user member person profile account", "employee emp staff worker agent"
# The tables that a column may refer to, by the patterns for the role that ends its name.
TABLES_BY_ROLE = {
    "manager mgr supervisor boss reports.to rep representative agent salesperson clerk cashier "
    "employee staff technician approver": f"{_STAFF} user person",
    "author owner creator editor reviewer moderator assignee reporter by": f"{_USERS} {_STAFF}",
    "sender recipient receiver follower followee followed following friend payer payee referrer "
    "inviter referred.by invited.by host guest buyer seller": f"{_USERS} customer client",
    "user client customer buyer": "user client customer",
    "^item product": "item product",  # `order_item_id` is no product.
    "ship.via carrier courier": "shipper carrier",
    "winner loser opponent home away": "team player club",
    "question answer": "post",
    "origin destination dest": "airport station location",
    "source target src dst from to": "node account user",
}
SELF_ROLE = re.compile(r"parent|(in )?reply to( \w+)?|duplicate of|prev(ious)?|mother|father")


class NameMatch(IntEnum):
    """The evidence that a column's name refers to a table."""

    NONE = 0
    ROLE = 1  # `manager_id` and employees.
    PARTIAL = 2  # `related_post_id` and posts, or `cust_id` and customers.
    EXACT = 3  # `customer_id` and customers.


class ColumnName(NamedTuple):
    words: tuple[str, ...]
    """The words without the key word: ("related", "post") for `relatedPostId`."""
    key_word: str
    """One of `KEY_WORDS` or `CODE_WORDS`, or empty."""

    @property
    def nouns(self) -> tuple[str, ...]:
        return tuple(map(get_stem, self.words))

    @property
    def is_key(self) -> bool:
        return bool(self.key_word) or not NATURAL_KEYS.isdisjoint(self.words[-1:])


@lru_cache(maxsize=1 << 14)
def parse_column_name(name: str) -> ColumnName:
    words = split_name(name)
    if len(words) > 1 and len(words[0]) == 1:  # A table's prefix, as in `o_custkey`.
        words = words[1:]
    if words in (["row", "id"], ["rowid"]):  # Like `id`, it names no table.
        words = ["id"]
    if words and words[-1] in KEY_WORDS | CODE_WORDS:
        return ColumnName(tuple(words[:-1]), words[-1])
    if words and words[0] in KEY_WORDS:  # `id_customer`
        return ColumnName(tuple(words[1:]), words[0])
    joined = re.fullmatch(r"(.{3,}?)(id|key|no)", words[-1]) if words else None
    if joined and not re.search(r"(paid|valid|[bg]rid|rapid|solid|liquid|oid|mid)$", joined[0]):
        return ColumnName((*words[:-1], joined[1]), joined[2])
    return ColumnName(tuple(words), "")


def get_table_nouns(name: str) -> tuple[str, ...]:
    words = split_name(name)
    return tuple(map(get_stem, [word for word in words if word not in TABLE_AFFIXES] or words))


def get_stem(word: str) -> str:
    """Return a stem that the singular and the plural of `word` share."""
    return re.sub(r"y$", "i", re.sub(r"(?<=..)[es]+$", "", IRREGULAR_PLURALS.get(word, word)))


def are_same_nouns(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Compare without word boundaries, which `mediatypeid` has lost."""
    if len(first) == len(second):
        return bool(first) and first == second
    return len({re.sub("[esyi]", "", "".join(nouns)) for nouns in (first, second)}) == 1


def is_own_id(column: str, table: str) -> bool:
    """Return whether `column` is named `id`, or `customer_id` in the table `customers`."""
    name = parse_column_name(column)
    is_own = not name.words or are_same_nouns(name.nouns, get_table_nouns(table))
    return is_own and name.key_word in KEY_WORDS


def match_name(column: str, table: str, key: str, is_own_table: bool) -> NameMatch:
    """Return the evidence that the name `column` refers to the column `key` of `table`."""
    name, key_name = parse_column_name(column), parse_column_name(key)
    nouns, table_nouns = name.nouns, get_table_nouns(table)
    if not nouns or (not name.key_word and name.words[-1].endswith("s") and name != key_name):
        return NameMatch.NONE  # A plural, such as `laps`, is a count.
    if not name.key_word and not QUANTITY_WORDS.isdisjoint(name.words[:-1]):
        return NameMatch.NONE
    targets = [target for target in (table_nouns, key_name.nouns) if target]
    if any(are_same_nouns(nouns, target) for target in targets):
        if is_own_table:  # `country` in countries is a name.
            return NameMatch.PARTIAL if name.key_word else NameMatch.NONE
        return NameMatch.EXACT
    if name.is_key and any(_is_partial_match(nouns, target) for target in targets):
        return NameMatch.PARTIAL
    phrase = " ".join(name.words)
    if is_own_table and SELF_ROLE.fullmatch(phrase):
        return NameMatch.ROLE
    for roles, tables in TABLES_BY_ROLE.items():
        has_role = re.search(rf"\b({roles.replace(' ', '|')})$", phrase)
        if has_role and not set(table_nouns[-1:]).isdisjoint(map(get_stem, tables.split())):
            return NameMatch.ROLE
    return NameMatch.NONE


def _is_partial_match(nouns: tuple[str, ...], target: tuple[str, ...]) -> bool:
    is_abbreviation = len(nouns) == len(target) == 1 and len(nouns[0]) > 2
    return (
        nouns[-len(target) :] == target
        or target[-len(nouns) :] == nouns
        or are_same_nouns(nouns, target[-1:])  # `order_item_id` and shop_orderitem.
        or (is_abbreviation and target[0].startswith(nouns[0]))
    )
