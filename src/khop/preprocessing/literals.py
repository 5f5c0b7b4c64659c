"""Parsing of lists and arrays as Python, NumPy and PyTorch print them."""

import polars as pl

FLOAT = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
ARRAY_CALL = r"(?s)^(?:\w+\.)*(?:array|tensor|Tensor|list)\(\s*(\[.*\])\s*(?:,\s*\w+=.*)?\)$"
SCALAR_CALL = (
    r"(?:(?:np|numpy)\.\w+|tensor|Decimal)\("
    r"""('[^']*'|"[^"]*"|[^,()]*)(?:,\s*\w+=[^()]*)?\)"""
)
ITEM = rf"""(?:'[^']*'|"[^"]*"|{FLOAT}|nan|None)"""
# The comma needs a space or nothing after it: `(1,234)` is a negative number in accounting.
TUPLE = rf"^\(({ITEM}(?:(?:, {ITEM})+|,))\)$"
SET = rf"^(?:(?:frozen)?set\(\)|(?:frozenset\()?\{{({ITEM}(?:, {ITEM})*)\}}\)?)$"
LIST = r"(?s)^\[.*\]$"
LIST_START = r"^([\[({]|(\w+\.)*(array|[tT]ensor|list|set|frozenset)\()"
ELLIPSIS = r"""[\d.'"],?\s+(\.\.\.|…),?\s+[-\d'"]"""
MISSING_ITEMS = ["nan", "none", "null", "na", "<na>"]


def unwrap_lists(text: pl.Series) -> pl.Series:
    """Rewrite `array([1, 2])`, `(1, 2)`, `{1, 2}` and `[np.int64(1), np.int64(2)]` as `[1, 2]`."""
    if not text.str.contains("[({]").any():
        return text
    text = text.str.replace(ARRAY_CALL, "${1}").str.replace_all(SCALAR_CALL, "${1}")
    return text.str.replace(TUPLE, "[${1}]").str.replace(SET, "[${1}]")


def split_vectors(text: pl.Series) -> pl.Series:
    """Split each value of `text` into its items. A single-row matrix `[[1, 2]]` is accepted."""
    inner = unwrap_lists(text).str.replace(r"(?s)^[\[({]+(.*?)[\])}]+$", "${1}")
    return inner.str.extract_all(r"""[^\s,;|'"]+""")


def is_vector_item(items: pl.Expr) -> pl.Expr:
    is_number = items.cast(pl.Float64, strict=False).is_not_null()
    return is_number | items.str.to_lowercase().is_in(MISSING_ITEMS)
