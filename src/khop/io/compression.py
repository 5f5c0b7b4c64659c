"""Opening of compressed files and zip archives, which are detected by their magic numbers."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from khop.io.limits import check_table_size
from khop.io.table import EMPTY_MESSAGE, format_values

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
DECOMPRESSION_ERRORS = zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile
COMPRESSION_SUFFIX = re.compile(r"(\.(gz|bz2|xz|zst|zstd))+$")
ZIP_MAGIC = b"PK\x03\x04", b"PK\x05\x06"
WORKBOOK_MEMBER = re.compile(r"(?i)xl[/\\]workbook\.|mimetype$")
AUXILIARY_MEMBER = re.compile(r"(?i)(^|/)([._]|(readme|licen[cs]e)[^/]*$)|/$")
HEAD_SIZE = 1 << 13
MAX_NESTING = 3
FilePath = str | os.PathLike[str]


class FileContent(NamedTuple):
    stream: io.BufferedReader  # The decompressed bytes.
    suffix: str  # In lower case, without a compression suffix such as `.gz`.
    size: int  # In bytes, or 0 for a pipe or a compressed file, whose size is unknown.

    def peek(self) -> bytes:
        return self.stream.peek(HEAD_SIZE)[:HEAD_SIZE]

    def read_all(self) -> bytes:
        check_table_size(self.size)
        if self.size:
            return self.stream.read(self.size)
        data = io.BytesIO()
        while data.write(self.stream.read(1 << 22)):
            check_table_size(data.tell())
        return data.getvalue()


@contextmanager
def open_content(source: FilePath, role: str) -> Iterator[FileContent]:
    """Open and decompress `source`. In a zip of several files, select the one named `role`."""
    if (path := Path(source).expanduser()).is_dir():
        remedy = "stream its files into a store with `khop prepare` and use --store"
        raise ValueError(f"it is a directory. Give the path of a table, or {remedy}")
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        content = FileContent(file, _get_suffix(path.name), os.fstat(file.fileno()).st_size)
        for _ in range(MAX_NESTING):
            head, suffix = content.peek(), content.suffix
            if opener := next((o for magic, o in OPENERS.items() if re.match(magic, head)), None):
                stream = opener(content.stream)
            elif head.startswith(ZIP_MAGIC):
                if not content.size:  # zipfile needs a seekable stream.
                    data = content.read_all()
                    content = FileContent(io.BufferedReader(io.BytesIO(data)), suffix, len(data))
                archive = stack.enter_context(zipfile.ZipFile(content.stream))
                if any(map(WORKBOOK_MEMBER.match, archive.namelist())):
                    content.stream.seek(0)
                    break
                member = _select_member(archive.namelist(), role)
                stream, suffix = _open_member(archive, member), _get_suffix(member)
            else:
                break
            content = FileContent(stack.enter_context(io.BufferedReader(stream)), suffix, 0)
        yield content


def _get_suffix(name: str) -> str:
    return PurePosixPath(COMPRESSION_SUFFIX.sub("", name.lower())).suffix


def _select_member(names: list[str], role: str) -> str:
    remedy = "Load it in Python, and save a table as Parquet or CSV"
    for suffix, kind in (".npy", "a NumPy .npz archive"), ("/data.pkl", "a PyTorch checkpoint"):
        if any(name.endswith(suffix) for name in names):
            raise ValueError(f"it is {kind}. {remedy}")
    if not (members := [name for name in names if not AUXILIARY_MEMBER.search(name)]):
        raise ValueError(EMPTY_MESSAGE)
    stem = role.partition("[")[0]
    matching = [name for name in members if PurePosixPath(name.lower()).name.split(".")[0] == stem]
    if len(matching or members) > 1:
        cause = f"it is a zip archive of {len(members):,} files: {format_values(members)}"
        raise ValueError(f"{cause}. Extract the table, or name it {stem}.csv inside the archive")
    return (matching or members)[0]


def _open_member(archive: zipfile.ZipFile, name: str) -> Any:
    try:
        return archive.open(name)
    except NotImplementedError:
        raise ValueError("its zip compression method is not supported. Extract it") from None
    except RuntimeError:
        raise ValueError("it is an encrypted zip archive. Extract it") from None
