"""Escaping of CSV text that a spreadsheet would evaluate as a formula, and its inverse."""

import polars as pl

# After +, - or @, only a function call, a sheet reference or a DDE link is unsafe. Numbers and
# usernames such as @ann therefore stay unchanged.
FORMULA_PATTERN = r"(=|[+\-@][^(!|]*[(!|])"


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each formula among the values. Column names are not changed."""
    return _replace_prefix(frame, f"^{FORMULA_PATTERN}", "'${1}")


def unescape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Remove the apostrophes that `escape_formulas` adds, from values and from column names."""
    pattern = f"^'{FORMULA_PATTERN}"
    names = pl.Series(frame.columns, dtype=pl.String).str.replace(pattern, "${1}")
    frame = _replace_prefix(frame, pattern, "${1}")
    if names.is_duplicated().any():
        return frame
    return frame.rename(dict(zip(frame.columns, names, strict=True)))


def _replace_prefix(frame: pl.DataFrame, pattern: str, replacement: str) -> pl.DataFrame:
    dtypes = pl.String, pl.Categorical, pl.Enum
    columns = (column.cast(pl.String) for column in frame if column.dtype in dtypes)
    matching = (column for column in columns if column.str.contains(pattern).any())
    return frame.with_columns(column.str.replace(pattern, replacement) for column in matching)
