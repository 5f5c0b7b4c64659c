"""Reading of SMILES and SDF files as tables with a column named `smiles`."""

import re

import numpy as np
import polars as pl

from khop.io.decoding import FileDecoder
from khop.io.delimited import SMILES_EXTENSION, read_delimited
from khop.io.frames import create_table
from khop.io.header import NUMBER, is_column_name, name_columns
from khop.io.limits import check_table_shape
from khop.io.table import EMPTY_MESSAGE, Table, make_unique_name, normalize_name

SMILES_LINE = re.compile(rf"(\S+(?:{SMILES_EXTENSION.pattern})?)\s*(.*)")


def read_smiles(name: str, data: bytes) -> Table:
    """Read lines with a SMILES and, after a tab or spaces, an optional name and values."""
    matches = enumerate((SMILES_LINE.match(line.strip()) for line in data.decode().split("\n")), 1)
    lines = {number: match.groups() for number, match in matches if match and match[1][0] != "#"}
    if not lines:
        raise ValueError(EMPTY_MESSAGE)
    first, rest = next(iter(lines.values()))
    if "," in first.partition(" ")[0]:  # No SMILES has a comma, so this is a CSV file.
        (table,) = read_delimited(name, iter([data]), FileDecoder(None), "graphs")
        return table
    has_header = len(first) > 1 and is_column_name(first)
    separator = "\t" if b"\t" in data else None
    widths = {len(rest.split(separator)) if rest else 0 for _, rest in lines.values()}
    # A name may contain spaces, and so the last column takes the remainder of the line.
    width = max(widths) if separator or len(widths) == 1 else 1
    if has_header:
        width = len(rest.split(separator)) if rest else min(width, 1)
    split_lines = ([smiles, *rest.split(separator, width - 1)] for smiles, rest in lines.values())
    rows = [[value or None for value in (row + [""] * width)[: width + 1]] for row in split_lines]
    frame = pl.DataFrame(rows, {str(index): pl.String for index in range(width + 1)}, orient="row")
    if has_header:
        header = [value or "" for value in rows[0]]
    else:
        is_named = width and not all(NUMBER.fullmatch(row[1]) for row in rows if row[1])
        header = ["smiles", "name"] if is_named else ["smiles"]
    frame = name_columns(frame[int(has_header) :], header)
    line_numbers = np.array([*lines])[int(has_header) :]
    return Table(name, frame, line_numbers, has_header, file_format="smiles")


def read_sdf(name: str, data: bytes) -> Table:
    """Read one row per SDF record, with its SMILES, its title as `name`, and its properties."""
    try:
        from rdkit import Chem, rdBase
    except ImportError:
        cause = "it is an SDF file, which needs RDKit, the extra khop[chem]"
        raise ValueError(f"{cause}. Run: pip install rdkit") from None

    sanitized, unsanitized = Chem.SDMolSupplier(), Chem.SDMolSupplier()
    records: list[dict[str, str | None]] = []
    with rdBase.BlockLogs():
        sanitized.SetData(data.decode())
        unsanitized.SetData(data.decode(), sanitize=False)
        for index in range(len(sanitized)):
            # An invalid molecule keeps its row, so that it is reported instead of dropped.
            if (molecule := sanitized[index] or unsanitized[index]) is None:
                records.append({"smiles": f"(unreadable SDF record {index + 1})"})
                continue
            keys = (key for key in molecule.GetPropNames() if normalize_name(key) != "smiles")
            values = {key: molecule.GetProp(key) for key in keys}
            if title := molecule.GetProp("_Name").strip():
                values = {make_unique_name("name", values): title} | values
            records.append({"smiles": Chem.MolToSmiles(molecule), **values})
    if not any(len(record) > 1 or " " not in str(record["smiles"]) for record in records):
        raise ValueError("it holds no SDF record that RDKit can parse. Export it again")
    schema = {key: pl.String for record in records for key in record}
    check_table_shape(len(records), len(schema))
    return create_table(name, pl.DataFrame(records, schema))
