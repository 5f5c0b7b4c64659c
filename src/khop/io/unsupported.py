"""Detection of unsupported file formats, so that the error message can name the format."""

import re

EXPORT = "Export the table as Parquet or CSV"
USE_DATABASE = "Give it as --database to `khop fit rows`, or export the table as Parquet or CSV"
EXTRACT = "Extract it, or use gzip, zstd, bzip2, xz or zip"
LIST_EDGES = "Write one row per edge, with its source and target"
PICKLE = "a Python pickle, which khop never loads because it can run code", EXPORT
# Each entry has a pattern for the first bytes, a description of the format, and a remedy.
SIGNATURES = (
    (rb"SQLite format 3\0", "a SQLite database", USE_DATABASE),
    (rb"(?s).{8}DUCK.\0", "a DuckDB database", USE_DATABASE),
    (rb"(?s).{4}Standard (Jet|ACE) DB", "an Access database", EXPORT),
    (rb"PGDMP[\0-\x08]", "a PostgreSQL dump", EXPORT),
    (rb"(?s)\x80([\x02\x03]|[\x04\x05]\x95)", *PICKLE),
    (rb"c(copy_reg|pandas[\w.]*|numpy[\w.]*)\n_?\w+\np0\n", *PICKLE),
    (rb"\x93NUMPY", "a NumPy array", EXPORT),
    (rb"\x89HDF\r\n", "an HDF5 file", EXPORT),
    (rb"MATLAB \d\.\d MAT-file", "a MATLAB file", "Export the matrix in Matrix Market format"),
    (rb"(RD[XAB]\d\n[XAB]\n|X\n\0\0\0|A\n[23]\n\d{6}\n)", "an R data file (RDS or RData)", EXPORT),
    (rb"ORC[\0-\x1f\x80-\xff]", "an ORC file", EXPORT),
    (rb"FEA1.{0,60}\0", "a Feather file of version 1", EXPORT),
    (rb"PARE[\0-\xff]{1,3}\0", "an encrypted Parquet file", "Decrypt it"),
    (rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\0", "a Stata file", EXPORT),
    (rb"\$FL[23]@", "an SPSS file", EXPORT),
    (rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}LIB", "a SAS file", EXPORT),
    (rb'(?s).{4}\0{4}\{"', "a safetensors file, such as a model", "Give the path of a table"),
    (rb"%PDF-\d", "a PDF document", EXPORT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a[\0-\xff]{0,8}\0", "an image", "Give the path of a table"),
    (rb"(?s).{257}ustar(\0|  \0)", "a tar archive", EXTRACT),
    (rb"7z\xbc\xaf", "a 7-Zip archive", EXTRACT),
    (rb"Rar!\x1a", "a RAR archive", EXTRACT),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", EXTRACT),
    (rb"\xff\x06\0\0sNaPpY", "compressed with Snappy", EXTRACT),
    (rb"\x1f\x9d", "compressed with Unix compress", EXTRACT),
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull`"),
    (rb"(?i)\s*<(!doctype html|html|table)[\s>]", "an HTML page", EXPORT),
    (rb"(\xef\xbb\xbf)?\s*<\?xml\s", "XML, but neither GraphML nor GEXF", EXPORT),
    (rb"\\begin\{tabular\}", "a LaTeX table", EXPORT),
    (rb"\s*(strict\s+)?(di)?graph(\s+[^\s{,]+)?\s*\{", "a Graphviz file", "Convert it to GraphML"),
    (rb"(#.*\n|\s)*@(prefix|base)\s", "RDF in Turtle", "Convert it to N-Triples"),
    (rb"(?i)(%.*\n|\s)*@relation\s", "an ARFF file", EXPORT),
    (rb"(c( .*)?\r?\n)*p (edge|col|sp|max|min|tw) \d+ \d+\s", "a DIMACS graph", LIST_EDGES),
    (rb"#.*\n# GMT .* \d{4}\r?\n# .*\n", "a NetworkX adjacency list", LIST_EDGES),
    (rb"(#.*\n|\s)*@<TRIPOS>", "a Mol2 file", "Convert it to SDF or SMILES"),
)


def check_supported(head: bytes, suffix: str) -> None:
    for pattern, description, remedy in SIGNATURES:
        # The oldest pickle protocol has no magic number.
        if re.match(pattern, head) or (suffix in (".pkl", ".pickle") and description == PICKLE[0]):
            raise ValueError(f"it is {description}. {remedy}")
