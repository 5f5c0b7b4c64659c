"""The entry point for reading files: format detection, dispatch and error translation."""

import io
import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from khop.errors import DataError, KhopError
from khop.io import graph_files, json_tables, matrices, molecule_files
from khop.io.columnar import read_columnar, read_parquet_chunks
from khop.io.compression import DECOMPRESSION_ERRORS, FileContent, FilePath, open_content
from khop.io.decoding import FileDecoder
from khop.io.delimited import read_delimited
from khop.io.frames import clean_table
from khop.io.limits import check_table_size, get_table_byte_limit
from khop.io.table import POLARS_ERRORS, Table
from khop.io.unsupported import check_supported
from khop.io.workbooks import read_workbook


class FileFormat(NamedTuple):
    read: Callable[[str, bytes], Table] | None  # None if `_parse_content` has a branch for it.
    signature: bytes | None  # A pattern for the first bytes, which overrides the suffix.
    suffixes: str = ""  # Separated by spaces.
    is_text: bool = True  # Whether to decode before `read`. An XML parser decodes by itself.


_XML_ROOT = rb"(?s)\s*<(?=[?!g]).*?(?<=<)%s[\s>]"
_PAJEK = rb"(?i)(%.*\n|\s)*\*(network\b.*\n(%.*\n|\s)*\*)?vertices\s+\d+\s"
_NTRIPLES = rb"(#.*\n|\s)*(<\w+:[^\s>]*>|_:\S+) <\w+:[^\s>]*> .+\.\r?\n"
_GML = rb"((#|Creator |Version ).*\n|\s)*graph\s*\[\s"
FORMATS = {
    # A CSV header may start with the letters of a magic number, but has no control bytes.
    "parquet": FileFormat(None, rb"(?s)PAR1.{0,64}?[\0-\x08\x0e-\x1f]"),
    "arrow": FileFormat(None, rb"ARROW1\0\0"),
    "arrow_stream": FileFormat(None, rb"\xff\xff\xff\xff"),
    "avro": FileFormat(None, rb"Obj\x01"),
    "workbook": FileFormat(None, rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    "matrix_market": FileFormat(matrices.read_matrix_market, rb"(?i)%%?MatrixMarket"),
    "graphml": FileFormat(graph_files.read_graphml, _XML_ROOT % b"graphml", ".graphml", False),
    "gexf": FileFormat(graph_files.read_gexf, _XML_ROOT % b"gexf", ".gexf", False),
    "gml": FileFormat(graph_files.read_gml, _GML, ".gml"),
    "pajek": FileFormat(graph_files.read_pajek, _PAJEK),
    "ntriples": FileFormat(graph_files.read_ntriples, _NTRIPLES, ".nt"),
    "sdf": FileFormat(molecule_files.read_sdf, rb"(.*\n){3}[ \d]{6,}V[23]000", ".sdf"),
    "smiles": FileFormat(molecule_files.read_smiles, None, ".smi .smiles .cxsmiles .ism"),
    "json": FileFormat(json_tables.read_json, rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', ".json"),
    "json_lines": FileFormat(json_tables.read_json_lines, None, ".jsonl .ndjson"),
}
BLOCK_SIZE = 1 << 25  # Bytes of delimited text per chunk.
WIDE_ENCODING = re.compile(rb"\xff|\xfe|[^\0]*\0")  # UTF-16 or UTF-32: not splittable at \n.
READ_ERRORS = ValueError, TypeError, EOFError, OverflowError, RecursionError, OSError


@dataclass(frozen=True)
class TableFile(os.PathLike[str]):
    path: str
    encoding: str | None  # The value of --encoding.

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


@contextmanager
def translate_read_errors(source: FilePath) -> Iterator[str]:
    """Yield the display name of `source`, and convert read errors to a `DataError` with it."""
    name = str(source) if str(source).isprintable() else repr(str(source))
    try:
        yield name
    except KhopError:
        raise
    except (*READ_ERRORS, *DECOMPRESSION_ERRORS, *POLARS_ERRORS) as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 raise it without an errno.
            raise DataError(f"{name}: {error.strerror}. Give the path of a table.") from None
        cause = str(error).partition("\n")[0].rstrip(".")
        has_remedy = type(error) in (ValueError, TypeError)
        remedy = "" if has_remedy else " It may be corrupt or truncated: write it again."
        raise DataError(f"{name} cannot be read: {cause}.{remedy}") from None


def read_file(source: FilePath, role: str, *, chunked: bool = False) -> Iterator[Table]:
    """Yield one table or, if `chunked` and the format allows it, one for each chunk of rows.

    `role` is the argument that the file was passed as, such as "edges" or "nodes[1]".
    """
    decoder = FileDecoder(source.encoding if isinstance(source, TableFile) else None)
    with translate_read_errors(source) as name, open_content(source, role) as file:
        for table in _parse_content(name, file, decoder, role, chunked):
            if table.node_table and "nodes" in role:
                table = table.node_table
            if decoder.assumes_windows_1252:
                note = f"{name}: decoded as Windows-1252. For another encoding, pass --encoding."
                table = replace(table, notes=(*table.notes, note))
            yield clean_table(table)


def _parse_content(
    name: str, content: FileContent, decoder: FileDecoder, role: str, chunked: bool
) -> Iterator[Table]:
    file_format = _detect_format(head := content.peek(), content.suffix)
    if file_format == "matrix_market" and not role.endswith("edges"):
        raise ValueError("it is a Matrix Market file, which works only as --edges. Save a table")
    if not file_format:
        use_blocks = chunked and not WIDE_ENCODING.match(head)
        blocks = _split_blocks(content.stream) if use_blocks else iter([content.read_all()])
        yield from read_delimited(name, blocks, decoder, role)
    elif read := FORMATS[file_format].read:
        decode = decoder.decode if FORMATS[file_format].is_text else bytes
        yield read(name, decode(content.read_all()))
    elif file_format == "workbook":
        yield read_workbook(name, content.read_all(), role)
    elif file_format == "parquet" and chunked and content.size:
        yield from read_parquet_chunks(name, content.stream, role)
    else:
        yield read_columnar(name, content.read_all(), file_format, role)


def _detect_format(head: bytes, suffix: str) -> str | None:
    """Return the key in `FORMATS` for a file's `head` and `suffix`, or None for delimited text."""
    by_suffix = next((name for name in FORMATS if suffix in FORMATS[name].suffixes.split()), None)
    for name, file_format in FORMATS.items():
        if file_format.signature and re.match(file_format.signature, head.removeprefix(BOM_UTF8)):
            return (by_suffix or name) if name == "json" else name
    if not by_suffix or FORMATS[by_suffix].is_text:
        check_supported(head, suffix)
    return by_suffix


def _split_blocks(file: io.BufferedReader) -> Iterator[bytes]:
    """Yield blocks of complete rows: each ends at a line feed outside quotes."""

    def read_line() -> bytes:
        line = file.readline(max_size + 1)
        if len(line) > max_size:
            check_table_size(len(line), "It is all one line: end each row with a line feed")
        return line

    block, max_size = file.read(BLOCK_SIZE), get_table_byte_limit()
    while True:
        lines = [block, read_line()]
        quote_count, extra_size = sum(line.count(b'"') for line in lines), 0
        # A quote that stays unbalanced for another BLOCK_SIZE is a literal one, as in 5" disk.
        while quote_count % 2 and lines[-1] and extra_size < BLOCK_SIZE:
            lines.append(line := read_line())
            quote_count, extra_size = quote_count + line.count(b'"'), extra_size + len(line)
        yield b"".join(lines)
        if not (block := file.read(BLOCK_SIZE)):
            return
