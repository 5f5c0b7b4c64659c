"""Time the rejection of input above each documented limit, and scaling below the limits.

    python -m benchmarks.limits [NAME ...]
    python -m benchmarks.limits --growth [NAME ...]

Each rejection runs as a command, limited to 3 GB and 60 s; its time includes imports. `--growth`
times `inspect` and `prepare` on a table and on one ten times as large, without imports. Memory is
the process's peak.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measure import (
    KHOP_COMMAND,
    Usage,
    format_time,
    format_usage,
    print_table,
    run_command,
)

MEMORY_LIMIT_BYTES, TIMEOUT_SECONDS = 3 * 10**9, 60
MEGABYTE = 10**6
INSPECT_EDGES = ["inspect", "--edges", "table"]
INSPECT_NODES = ["inspect", "--edges", "edges", "--nodes", "table", "--label", "y"]


def write_text_table(text: str, command: list[str], name: str = "table") -> list[str]:
    Path(name).write_text(text)
    return [name if word == "table" else word for word in command]


def write_gzip_table(chunk_bytes: bytes, command: list[str]) -> list[str]:
    Path("table").write_bytes(gzip.compress(chunk_bytes) * 20_000)
    return command


def write_repeated_rows(value: object, row_count: int, file_format: str = "parquet") -> list[str]:
    chunk = pl.select(source=1, target=2, value=pl.lit(value)).select(
        pl.all().repeat_by(row_count // 100).explode()
    )
    getattr(pl.concat([chunk.lazy()] * 100), f"sink_{file_format}")("table", compression="zstd")
    return INSPECT_EDGES


def write_compressed_workbook() -> list[str]:
    with (
        zipfile.ZipFile("table", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings.xml", "w") as file,
    ):
        file.writelines([b" " * MEGABYTE] * 2_000)
    return INSPECT_EDGES


def write_sparse_workbook() -> list[str]:
    import xlsxwriter

    with xlsxwriter.Workbook("table") as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["source", "target"])
        sheet.write("XFD1048576", "x")
    return INSPECT_EDGES


def write_long_record() -> list[str]:
    Path("graphs").write_text("graph_id,y\na,0\nb,1\n")
    command = ["fit", "graphs", "--graphs", "graphs", "--nodes", "table", "--out", "run"]
    return write_text_table("graph_id,code\nb,x\n" + "a,x\n" * 100_000, command)


def format_numbered_lines(template: str, count: int) -> str:
    return "".join(template.format(index) for index in range(count))


OVERSIZED_INPUTS: dict[str, Callable[[], list[str]]] = {
    "columns": lambda: write_text_table(
        (format_numbered_lines("c{},", 10**6) + "\n") * 3, INSPECT_EDGES
    ),
    "keys": lambda: write_text_table(
        format_numbered_lines('{{"k{}": 1}}\n', 200_000), INSPECT_EDGES, "table.jsonl"
    ),
    "cell": lambda: write_text_table("source,target\na," + "b" * 100 * MEGABYTE, INSPECT_EDGES),
    "classes": lambda: write_text_table(
        "id,y\n" + format_numbered_lines("{0},c{0}\n", 10**6), INSPECT_NODES
    ),
    "labels": lambda: write_text_table(
        "id,y\n" + format_numbered_lines("{0},a|c{0}\n", 10**6), INSPECT_NODES
    ),
    "relations": lambda: write_text_table(
        "a,b,r\n" + format_numbered_lines("1,2,{}\n", 10**6), [*INSPECT_EDGES, "--relation=r"]
    ),
    "record": write_long_record,
    "gzip": lambda: write_gzip_table(b"1,2\n" * (MEGABYTE // 4), INSPECT_EDGES),
    "gzip-line": lambda: write_gzip_table(
        b"1" * MEGABYTE, ["prepare", *INSPECT_EDGES[1:], "--out", "store"]
    ),
    "parquet-rows": lambda: write_repeated_rows(0, 2 * 10**8),
    "parquet-text": lambda: write_repeated_rows("x" * MEGABYTE, 10_000),
    "arrow": lambda: write_repeated_rows(0, 2 * 10**8, "ipc"),
    "xlsx": write_compressed_workbook,
    "xlsx-corner": write_sparse_workbook,
}


def measure_rejection(name: str) -> list[str]:
    def limit_memory() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("edges").write_text("source,target\n0,1\n")
        command, start = [*KHOP_COMMAND, *OVERSIZED_INPUTS[name]()], time.perf_counter()
        completed = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            preexec_fn=limit_memory,
        )
        seconds = time.perf_counter() - start
    if completed.returncode != 2 or "limit" not in completed.stderr:
        raise RuntimeError(f"{name} ended with status {completed.returncode}:\n{completed.stderr}")
    return [name, format_time(seconds), completed.stderr.splitlines()[-1]]


BASE_SIZES = {  # The smaller of the two sizes of each scaled dimension.
    "edges": 500_000,
    "nodes": 100_000,
    "columns": 2_000,
    "classes": 1_000,
    "labels": 1_000,
    "cell": 900_000,
    "leaves": 100_000,
}


def write_tables(directory: Path, name: str, size: int) -> None:
    rng = np.random.default_rng(0)
    num_nodes = {"edges": size // 10, "columns": 200, "cell": 8}.get(name, size)
    num_nodes = 50_000 if name in ("classes", "labels") else num_nodes
    edge_index = rng.integers(num_nodes, size=(2, size if name == "edges" else 2 * num_nodes))
    if name == "leaves":  # A star graph.
        edge_index = np.stack([np.zeros(num_nodes, int), np.arange(num_nodes)])
    pl.DataFrame({"source": edge_index[0], "target": edge_index[1]}).write_csv(directory / "edges")

    def sample_words(count: int, vocabulary_size: int) -> pl.Series:
        return "w" + pl.Series(rng.integers(vocabulary_size, size=count)).cast(pl.String)

    columns = {
        "id": np.arange(num_nodes),
        "y": sample_words(num_nodes, size if name == "classes" else 2),
    }
    if name == "labels":
        columns["y"] = sample_words(num_nodes, size) + "|" + sample_words(num_nodes, size)
    elif name == "nodes":
        text = sample_words(num_nodes, 5000) + " " + sample_words(num_nodes, 5000)
        columns |= {
            "x": rng.random(num_nodes),
            "category": sample_words(num_nodes, 50),
            "text": text,
        }
    elif name == "columns":
        columns |= {f"x{number}": rng.random(num_nodes).round(3) for number in range(size)}
    elif name == "cell":
        columns["text"] = [" ".join(sample_words(size // 7, 99_999)) for _ in range(num_nodes)]
    pl.DataFrame(columns).write_csv(directory / "nodes")


def run_worker(step: str, directory: Path) -> None:
    import khop

    for tables in directory / "warmup", directory:  # Warm up imports and compilation first.
        start, files = time.perf_counter(), (tables / "edges", tables / "nodes")
        if step == "inspect":
            data = khop.read(*files)
            read_seconds = time.perf_counter() - start
            str(khop.inspect(data, label="y"))
        else:
            khop.prepare(*files, out=tables / "store", label="y")
            read_seconds = 0.0
    print(json.dumps([read_seconds, time.perf_counter() - start]))


def measure_growth(name: str, size: int) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        (warmup := Path(directory, "warmup")).mkdir()
        write_tables(warmup, "edges", 1_100_000)
        write_tables(Path(directory), name, size)
        row = [name, f"{size:,}"]
        for step in "inspect", "prepare":
            usage = run_command(
                sys.executable, "-m", "benchmarks.limits", "--worker", step, directory
            )
            read_seconds, seconds = json.loads(usage.output.splitlines()[-1])
            row += [format_time(read_seconds)] * (step == "inspect")
            row.append(format_usage(Usage(seconds, usage.peak_bytes)))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "names", nargs="*", help=f"of {[*OVERSIZED_INPUTS]}; for growth, of {[*BASE_SIZES]}"
    )
    parser.add_argument("--growth", action="store_true", help="time sizes below the limits")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        run_worker(arguments.worker[0], Path(arguments.worker[1]))
    elif arguments.growth:
        rows = (
            measure_growth(name, BASE_SIZES[name] * factor)
            for name in arguments.names or BASE_SIZES
            for factor in (1, 10)
        )
        print_table("Growth", ["Dimension", "Size", "Read", "Read and inspect", "Prepare"], rows)
    else:
        print_table(
            "Rejected inputs",
            ["Input", "Time", "Message"],
            map(measure_rejection, arguments.names or OVERSIZED_INPUTS),
        )


if __name__ == "__main__":
    main()
