"""The benchmark steps in khop, as methods that read files and as equivalent commands."""

from functools import cache
from pathlib import Path

import khop
from benchmarks.end_to_end import inputs
from benchmarks.end_to_end.inputs import InputFiles
from khop.data.loading import fit_node_dataset
from khop.options.tables import TableOptions
from khop.options.values import format_flag

NETWORK_OPTIONS = {"model": "gcn", "hidden": inputs.HIDDEN, "depth": 2}
NODE_OPTIONS = NETWORK_OPTIONS | {"label": "label", "dropout": 0.5, "epochs": inputs.NODE_EPOCHS}
EMBED_OPTIONS = NETWORK_OPTIONS | {
    "method": "gnn",
    "dim": inputs.DIM,
    "epochs": inputs.NODE_EPOCHS // 2,
}
LINK_OPTIONS = {"model": "lightgcn", "dim": inputs.DIM, "depth": 2}
LINK_OPTIONS |= {"epochs": inputs.LINK_EPOCHS, "batch_size": inputs.LINK_BATCH_SIZE}
GRAPH_OPTIONS = {
    "model": "gin",
    "hidden": inputs.HIDDEN,
    "depth": 3,
    "label": "label",
    "structure": False,
}
GRAPH_OPTIONS |= {"epochs": inputs.GRAPH_EPOCHS, "batch_size": inputs.GRAPH_BATCH_SIZE}


class Steps:
    def __init__(self, files: InputFiles, directory: Path) -> None:
        self.files, self.directory = files, directory
        self.load = cache(lambda name: khop.load(directory / name))
        self.collection_tables = {
            name: files.collection / f"{name}.csv" for name in ("graphs", "nodes", "edges")
        }

    def _read_data(self):
        return khop.read(self.files.edges, self.files.nodes)

    def read(self):
        fit_node_dataset(self._read_data(), TableOptions(label="label"), print)

    def inspect(self):
        str(khop.inspect(self._read_data(), label="label"))

    def prepare(self):
        files = self.files
        khop.prepare(
            files.edges, files.nodes, out=self.directory / "store", label="label", force=True
        )

    def fit_nodes(self):
        self.fitted = khop.NodePredictor(**NODE_OPTIONS).fit(self._read_data())

    def save_nodes(self):
        self.fitted.save(self.directory / "nodes", force=True)

    def predict_nodes(self):
        self.load("nodes").predict(self._read_data()).write_csv(self.directory / "out.csv")

    def explain(self):
        self.load("nodes").explain(self._read_data(), read_first_source(self.files))

    def embed(self):
        khop.Embedder(**EMBED_OPTIONS).fit(self._read_data())

    def fit_links(self):
        self.fitted = khop.LinkPredictor(**LINK_OPTIONS).fit(khop.read(self.files.edges))

    def save_links(self):
        self.fitted.save(self.directory / "links", force=True)

    def load_links(self):
        khop.load(self.directory / "links")

    def top_k(self):
        top_k = self.load("links").predict(
            khop.read(self.files.edges), self.files.sources, inputs.TOP_K
        )
        top_k.write_csv(self.directory / "out.csv")

    def score_pairs(self):
        scores = self.load("links").predict(khop.read(self.files.edges), self.files.edges)
        scores.write_csv(self.directory / "out.csv")

    def fit_graphs(self):
        self.fitted = khop.GraphPredictor(**GRAPH_OPTIONS).fit(khop.read(**self.collection_tables))

    def save_graphs(self):
        self.fitted.save(self.directory / "graphs", force=True)

    def predict_graphs(self):
        self.load("graphs").predict(khop.read(**self.collection_tables)).write_csv(
            self.directory / "out.csv"
        )


def read_first_source(files: InputFiles) -> str:
    return files.sources.read_text().split()[1]


def format_options(options: dict[str, object]) -> str:
    return " ".join(
        format_flag(f"no_{name}") if value is False else f"{format_flag(name)} {value}"
        for name, value in options.items()
    )


def build_commands(files: InputFiles, directory: Path) -> dict[str, str]:
    edges, output = f"--edges {files.edges}", f"--force --out {directory}"
    tables = f"{edges} --nodes {files.nodes}"
    predict_pairs = f"predict {directory}/links {edges} --pairs"
    collection = " ".join(
        f"--{role} {files.collection}/{role}.csv" for role in ("graphs", "nodes", "edges")
    )
    return {
        "inspect": f"inspect {tables} --label label",
        "prepare": f"prepare {tables} --label label {output}/store",
        "fit_nodes": f"fit nodes {tables} {format_options(NODE_OPTIONS)} {output}/nodes",
        "predict_nodes": f"predict {directory}/nodes {tables} {output}/out.csv",
        "explain": f"explain {directory}/nodes {tables} --node {read_first_source(files)}",
        "embed": f"embed {tables} {format_options(EMBED_OPTIONS)} {output}/embeddings",
        "fit_links": f"fit links {edges} {format_options(LINK_OPTIONS)} {output}/links",
        "top_k": f"{predict_pairs} {files.sources} --top {inputs.TOP_K} {output}/out.csv",
        "score_pairs": f"{predict_pairs} {files.edges} {output}/out.csv",
        "fit_graphs": f"fit graphs {collection} {format_options(GRAPH_OPTIONS)} {output}/graphs",
        "predict_graphs": f"predict {directory}/graphs {collection} {output}/out.csv",
    }
