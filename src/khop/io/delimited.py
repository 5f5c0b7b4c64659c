"""Reading of delimited text such as CSV. Values are read as strings, so `007` stays `007`."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.io.decoding import FileDecoder
from khop.io.formulas import unescape_formulas
from khop.io.header import (
    count_standard_names,
    find_header,
    find_index_columns,
    has_row_names,
    is_column_name,
    name_columns,
)
from khop.io.limits import check_table_shape, check_table_size, get_table_byte_limit
from khop.io.table import EMPTY_MESSAGE, SAMPLE_SIZE, DecimalMarkConfidence, Table, format_count

ENDPOINT_COMMENT = re.compile(r"(?i)[#%]+ *(source|src|from) ?(node)?_?(id)?$")  # `# From,To`
PERCENT_COMMENT = re.compile(r"%(?![0-9A-F]{2})")  # But `%C3%A9` is an id.
MAX_PREAMBLE_LINES = 100_000  # The start of the table is searched for within this many lines.
BYTES_PER_CELL = 16  # The minimum size of a Polars string.
ZLIB_MAGIC = b"x\x01", b"x^", b"x\xda"
NumberedRows = tuple[pl.DataFrame, range | np.ndarray]
SEPARATORS = ",;\t| "
DOUBLE_COLON = "::"
NO_SEPARATOR = "\x1f"  # The separator of a single-column file; it does not occur in text.
COMMENT = re.compile(r"\s*([#%]+(\s|$)|```|sep=.?\s*$)")
LEADING_COMMENTS = re.compile(rb"(?:[ \t]*(?:[#%]+(?:[ \t].*)?)?\n)*+")
QUOTED_CELL = re.compile(r'(?<![^,;\t| :\n])"(?:[^"]++|"")*+(?:"|\Z)')
# The extension of a CXSMILES, as in `C[C@H](O)CC |&1:1|`.
SMILES_EXTENSION = re.compile(r"(?<=[\w)\]*]) \|(?:[$(]|r\b|[\w&^]+:)[^|\n]*\|")
SAMPLE_BYTES, SAMPLE_ROWS = 1 << 20, 30

csv.field_size_limit(2**31 - 1)


def read_delimited(
    name: str, blocks: Iterator[bytes], decoder: FileDecoder, role: str
) -> Iterator[Table]:
    """Yield a table for each block of complete rows. The first block determines the layout."""
    data = decoder.decode(next(blocks))
    block = TextBlock.from_bytes(name, data, _detect_separator(data))
    del data
    layout = _detect_layout(block, role)
    tables = _parse_blocks(block, layout, blocks, decoder)
    if layout.counts:
        return _check_count_line(tables, layout.counts)
    if len(counts := _parse_count_line(layout.first_row)) > 1 and role.endswith("edges"):
        return _drop_count_line(tables, counts)
    return tables


class TextLayout(NamedTuple):
    header: list[str]  # Empty if there is none.
    first_row: list[str]  # The header or, if there is none, the first row of data.
    start: int  # The number of records above the first row of data.
    skip_lines: int  # The number of lines that those records span.
    title_count: int  # The number of non-empty rows above the header.
    counts: list[int]  # The numbers in a skipped first line, such as the row count.


def _detect_layout(block: "TextBlock", role: str) -> TextLayout:
    sample, cell_count = [], 0
    for record in islice(block.iter_records(), MAX_PREAMBLE_LINES):
        check_table_shape(0, len(record[1]))
        sample.append(record)
        cell_count += len(record[1]) * (not block.is_comment(record[1]))
        if cell_count > SAMPLE_SIZE and len(sample) >= 8:
            break
    cells = [[] if block.is_comment(row) else row for _, row in sample]
    if not (nonempty := [index for index, row in enumerate(cells) if any(row)]):
        raise ValueError(EMPTY_MESSAGE)
    first, *others = nonempty
    has_unique_width = others and all(len(cells[index]) != len(cells[first]) for index in others)
    if counts := _parse_count_line(cells[first]) if has_unique_width else []:
        cells[first], (first, *others) = [], others

    line_count = sample[first - 1][0] if first else 0
    lines = islice(io.BytesIO(block.data), line_count, line_count + 2)
    is_quoted = all(line.startswith(b'"') for line in lines)
    header_index: int | None = first
    if has_row_names(cells[first], [cells[index] for index in others], is_quoted, role):
        cells[first] = ["", *cells[first]]
    else:
        names_in_comment = any(ENDPOINT_COMMENT.match(row[0]) for _, row in sample[:first] if row)
        assume_header = block.separator != " " and not names_in_comment
        header_index = find_header(cells, assume_header)
    if header_index is None:
        return TextLayout([], cells[first], first, line_count, 0, counts)
    title_count = sum(map(any, cells[:header_index])) + bool(counts)
    header, skip_lines = cells[header_index], sample[header_index][0]
    return TextLayout(header, header, header_index + 1, skip_lines, title_count, [])


def _parse_blocks(
    block: "TextBlock", layout: TextLayout, blocks: Iterator[bytes], decoder: FileDecoder
) -> Iterator[Table]:
    name, separator, header = block.name, block.declared_separator, layout.header
    frame, rows = block.parse(layout.start, layout.skip_lines, len(layout.first_row), header)
    note = f"{name}: skipped {format_count(layout.title_count, 'row')} above the header."
    decimal, notes = "," if separator == ";" else ".", (note,) if layout.title_count else ()
    confidence = (
        DecimalMarkConfidence.SPECIFIED
        if separator in (",", NO_SEPARATOR)
        else DecimalMarkConfidence.DEFAULT
    )
    table = Table(name, frame, rows, bool(header), decimal, confidence, notes)
    yield (table := replace(table, index_columns=find_index_columns(header, frame.columns)))
    row_offset = layout.start
    for data in blocks:
        row_offset = int(rows[-1]) if len(rows) else row_offset
        block = TextBlock.from_bytes(name, decoder.decode(data, row_offset), separator, row_offset)
        frame, rows = block.parse(0, 0, len(layout.first_row), header)
        yield replace(table, frame=frame, row_numbers=rows)


@dataclass(frozen=True)
class TextBlock:
    name: str
    data: bytes
    declared_separator: str
    row_offset: int  # The number of rows in the preceding blocks.

    @classmethod
    def from_bytes(cls, name: str, data: bytes, separator: str, row_offset: int = 0) -> Self:
        if BYTES_PER_CELL * len(data) > get_table_byte_limit():  # Else the limit cannot be reached.
            check_table_size(BYTES_PER_CELL * (data.count(separator.encode()) + data.count(b"\n")))
        if separator == " ":
            data = data.replace(b"\t", b" ")
        elif separator == DOUBLE_COLON:
            data = data.replace(separator.encode(), NO_SEPARATOR.encode())
        return cls(name, data, separator, row_offset)

    @property
    def separator(self) -> str:
        """The separator in `data`. `::` is replaced, because the parsers need one character."""
        return NO_SEPARATOR if self.declared_separator == DOUBLE_COLON else self.declared_separator

    def parse(self, start: int, skip_lines: int, width: int, header: list[str]) -> NumberedRows:
        """Return the rows from record `start` (after `skip_lines` lines), and their numbers."""
        if (frame := self._parse_with_polars(skip_lines, width)) is None:
            frame, rows = self._parse_by_row(start, width, bool(header))
        else:
            rows = range(first := self.row_offset + start + 1, first + frame.height)
        frame = name_columns(frame, header)
        return unescape_formulas(frame) if b"'" in self.data else frame, rows

    def is_comment(self, row: list[str]) -> bool:
        if not row or COMMENT.match(row[0]):
            return bool(row)
        if self.separator == " " and row[0].startswith("#"):  # Otherwise `#python` is an id.
            return True
        return (self.separator == " " or len(row) == 1) and bool(PERCENT_COMMENT.match(row[0]))

    def iter_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the number of lines read so far and the fields of each record."""
        lines: Iterator[str] = (line.decode() for line in io.BytesIO(self.data))
        if self.separator == " ":
            lines = (re.sub(r"^\s*(#|%\s).*|\s#\s.*", "", line).strip() + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        line_count = 0
        try:
            for row in reader:
                line_count = reader.line_num
                yield line_count, row
        except csv.Error:
            raise DataError(
                f"{self.name}, line {self.row_offset + line_count + 1}: a quoted cell does not "
                'end at a separator. Close its quotes, and write a quote inside it as "".'
            ) from None

    def _parse_with_polars(self, skip_lines: int, width: int) -> pl.DataFrame | None:
        """Parse with Polars, which is faster, or return None if a row needs `_parse_by_row`."""
        data, separator = self.data, self.separator.encode()
        body_start = sum(map(len, islice(io.BytesIO(data), skip_lines)))
        markers = (b"#", b"\n#"), (b"%", b"\n%"), (b"#", b" # "), (b'"', separator + b' "')
        # Each pair starts with a single byte, for which the search is much faster.
        has_marker = any(all(data.find(part, body_start) >= 0 for part in pair) for pair in markers)
        if has_marker or data.startswith((b"#", b"%"), body_start):
            return None
        padding = b"\n" * data.startswith(ZLIB_MAGIC)  # Else Polars would decompress it.
        schema = {str(index): pl.String for index in range(width)}
        read_csv = partial(pl.read_csv, has_header=False, separator=self.separator, schema=schema)
        try:
            frame = read_csv(padding + data, skip_lines=skip_lines + len(padding))
        except pl.exceptions.PolarsError:
            return None
        null_counts = frame.null_count().row(0)
        if self.separator == " " and len(set(null_counts)) > 1:  # Repeated spaces.
            return None
        if not null_counts[-1]:
            return frame
        # Polars pads short rows with nulls, so detect them by counting the separators.
        expected = (width - 1) * (frame.height - data.count(b"\n\n", max(body_start - 1, 0)))
        if b'"' in data:
            quoted = pl.all().str.count_matches(self.separator, literal=True).sum()
            expected += sum(frame.select(quoted).row(0))
        return frame if data.count(separator, body_start) == expected else None

    def _parse_by_row(self, start: int, width: int, has_header: bool) -> NumberedRows:
        """Parse with `csv`, skipping comments and blank lines. Every row needs `width` cells."""
        rows, row_numbers = [], []
        records = enumerate(self.iter_records(), self.row_offset + 1)
        for number, (_, row) in islice(records, start, None):
            has_width = len(row) >= width and not any(row[width:])
            # Below a header, a full row that starts with `# 1` is data.
            is_data = has_width and has_header and self.separator != " "
            is_comment = self.is_comment(row) and not is_data
            if not has_header and row and PERCENT_COMMENT.match(row[0]):
                is_edge = has_width and row[1:2] and row[1][:1] == "%"  # As in `%1,%2`.
                is_comment |= not is_edge
            if not any(map(str.strip, row)) or is_comment:
                continue
            if not has_width:
                raise DataError(
                    f"{self.name}, row {number}: it has {format_count(len(row), 'cell')}, where "
                    f"the {'header' if has_header else 'first row'} has {width}. Add the missing "
                    f"separators, or quote any cell that holds {self.declared_separator!r}."
                )
            rows.append(row[:width])
            row_numbers.append(number)
        frame = pl.DataFrame(rows, {str(i): pl.String for i in range(width)}, orient="row")
        return frame.select(pl.all().replace("", None)), np.array(row_numbers, dtype=np.int64)


def _detect_separator(data: bytes) -> str:
    rows = _sample_rows(data)
    if _is_single_column(rows):
        return NO_SEPARATOR
    if len(rows) > 1 and rows[0].replace(" ", "").isdecimal():  # It may be the row count.
        rows = rows[1:]
    if _is_double_colon_separated(rows):
        return DOUBLE_COLON
    sample = "\n".join(rows)[:30_000]
    present = [separator for separator in SEPARATORS if separator in sample]
    # The separator occurs in the header too, unlike that of lists such as `a|b|c`.
    in_every_row = [separator for separator in present if all(separator in row for row in rows)]
    present = in_every_row if "".join(in_every_row).strip(" ") else present
    if len(present) < 2:
        return "".join(present) or ","
    from clevercsv import Sniffer  # Slow to import, and rarely needed.

    if (dialect := Sniffer().sniff(sample, delimiters=present)) is None:
        remedy = "Save it with commas, quoting cells that hold one"
        raise ValueError(f"its separator is ambiguous. {remedy}")
    return dialect.delimiter or ","


def _sample_rows(data: bytes) -> list[str]:
    """Return the first lines of `data` that are not comments, with quoted cells masked."""
    start = len(match[0]) if (match := LEADING_COMMENTS.match(data)) else 0
    end = data.find(b"\n", start + SAMPLE_BYTES)
    text = data[start : len(data) if end < 0 else end].decode()
    text = QUOTED_CELL.sub('"x"', text) if '"' in text else text
    lines = (match[0] for match in re.finditer(r".+", text))
    rows = list(islice((s for s in lines if s.strip() and not COMMENT.match(s)), SAMPLE_ROWS))
    return [row for row in rows if row[0] != "%"] or rows


def _is_single_column(rows: list[str]) -> bool:
    """Return whether `rows` have one column, so that spaces and `|` are part of the values."""
    if len(rows) < 2 or any(separator in rows[0].strip() for separator in SEPARATORS):
        return False
    values = [SMILES_EXTENSION.sub("", row).strip() for row in rows[1:]]
    if any(separator in value for value in values for separator in ",;\t"):
        return False
    if count_standard_names(re.split("[ |]", values[0])) > 1 or DOUBLE_COLON in rows[0]:
        return False
    if rows[0].strip().isdecimal() or all("|" in value for value in values):
        return False
    return is_column_name(rows[0]) or not all(" " in value for value in values)


def _is_double_colon_separated(rows: list[str]) -> bool:
    """Return True for rows such as `1::2::5`, and False for ids such as `Gene::2157`."""
    present = (sep for sep in (DOUBLE_COLON, *SEPARATORS) if rows and sep in rows[0])
    constant = [sep for sep in present if len({row.count(sep) for row in rows}) == 1]
    return DOUBLE_COLON in constant and bool(len(constant) == 1 or re.match(r"\d{1,3}::", rows[0]))


def _parse_count_line(row: list[str]) -> list[int]:
    """Return the values of `row` if it consists of one to three integers, and otherwise []."""
    words = " ".join(row).split()
    is_counts = len(words) <= 3 and all(word.isdecimal() and len(word) < 19 for word in words)
    return list(map(int, words)) if is_counts else []


def _check_count_line(tables: Iterator[Table], counts: list[int]) -> Iterator[Table]:
    """Yield `tables`, then check that the skipped `counts` match their number of rows or nodes."""
    first, row_count = next(tables), 0
    for table in chain([first], tables):
        row_count += table.frame.height
        yield table
    node_counts = {_get_endpoints(first).n_unique()}
    if (max_id := _find_max_id(first)) is not None:
        node_counts |= {max_id, max_id + 1}
    if row_count not in counts and not (len(counts) == 1 and counts[0] in node_counts):
        raise first.make_error(
            f"its first line, {' '.join(map(str, counts))!r}, is not a row of the table, nor the "
            f"number of its {format_count(row_count, 'row')}. Complete or delete that line."
        )


def _drop_count_line(tables: Iterator[Table], counts: list[int]) -> Iterator[Table]:
    """Drop the first row if its `counts` are the numbers of nodes and edges instead of an edge.

    The last count must equal the number of remaining rows and exceed every id. One of the other
    counts must be at least the largest id.
    """
    first = next(tables)
    *node_counts, edge_count = counts
    is_candidate, row_count = False, first.frame.height - 1
    if edge_count >= row_count > 0:
        edges = first.take(np.arange(1, first.frame.height))
        max_id = _find_max_id(edges)
        is_candidate = max_id is not None and max_id < edge_count and max_id <= max(node_counts)
    if is_candidate and edge_count == row_count:
        first, is_candidate = edges, False
    yield first
    for table in tables:
        row_count += table.frame.height
        yield table
    if is_candidate and edge_count == row_count:
        raise first.make_error("it holds the numbers of nodes and edges. Delete that line.", row=0)


def _get_endpoints(table: Table) -> pl.Series:
    return pl.concat(table.frame[:, :2].get_columns())


def _find_max_id(table: Table) -> int | None:
    """Return the largest value of the first two columns, or None unless all are integers."""
    ids = _get_endpoints(table).str.strip_chars().cast(pl.Int64, strict=False)
    return None if ids.has_nulls() or ids.is_empty() else int(ids.to_numpy().max())
