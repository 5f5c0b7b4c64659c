"""Conversion of NetworkX graphs and graph files to an edge table with a `node_table`."""

import io
import logging
import re
import shlex
import sys
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from xml.etree import ElementTree

import numpy as np
import polars as pl

from khop.io.frames import create_edge_table, create_table
from khop.io.limits import check_table_shape, check_table_size
from khop.io.table import EMPTY_MESSAGE, Table, make_unique_name, quote_value

BYTES_PER_NODE = 500  # The memory that NetworkX needs for a node.
# NetworkX and RDFLib raise these for malformed input. XML's ParseError is a SyntaxError.
PARSE_ERRORS = SyntaxError, LookupError, ValueError, TypeError, AttributeError, StopIteration


def is_networkx_graph(source: Any) -> bool:
    return "networkx" in sys.modules and isinstance(source, sys.modules["networkx"].Graph)


def convert_networkx(name: str, graph: Any, is_directed: bool | None = None) -> Table:
    edges = _create_frame(["source", "target"], graph.edges, graph.graph.get("edge_default"))
    nodes = _create_frame(["id"], graph.nodes, graph.graph.get("node_default"))
    is_directed = graph.is_directed() if is_directed is None else is_directed
    notes = (f"{name} is directed. To use the directions, pass --directed.",) * is_directed
    return replace(create_edge_table(name, edges, nodes), notes=notes)


def read_graphml(name: str, data: bytes) -> Table:
    """Read the union of all graphs in a GraphML file, including nested ones."""
    with _translate_parse_errors("GraphML") as nx:
        root = ElementTree.fromstring(data)
        graphs = root.findall(".//{*}graph")
    node_graphs: dict[str | None, ElementTree.Element] = {}
    for graph in graphs:
        for node in graph.findall("{*}node"):
            if node_graphs.setdefault(node.get("id"), graph) is not graph:
                node_id = quote_value(node.get("id"))
                cause = f"it holds {len(graphs):,} graphs, and more than one has a node {node_id}"
                raise ValueError(f"{cause}. Make ids unique, or save one graph per file")
    with _translate_parse_errors("GraphML"):
        if len(graphs) > 1:
            _merge_graphs(root, graphs)
            data = ElementTree.tostring(root)
        del root, graphs, node_graphs
        graph = nx.read_graphml(io.BytesIO(data))
    return convert_networkx(name, graph)


def _merge_graphs(root: ElementTree.Element, graphs: list[ElementTree.Element]) -> None:
    """Move all nodes and edges into the first graph, which is the only one that NetworkX reads."""
    elements = [element for graph in graphs[1:] for element in graph if element.tag[-4:] != "data"]
    for parent in root.findall(".//{*}graph/.."):
        parent.attrib.pop("yfiles.foldertype", None)
        parent[:] = [child for child in parent if child is graphs[0] or child.tag != graphs[0].tag]
    graphs[0].extend(elements)
    if any(graph.get("edgedefault") == "directed" for graph in graphs):
        graphs[0].set("edgedefault", "directed")
    for edge in graphs[0].findall("{*}edge"):
        edge.attrib.pop("directed", None)


def read_gexf(name: str, data: bytes) -> Table:
    with _translate_parse_errors("GEXF") as nx:
        graph = nx.read_gexf(io.BytesIO(data))
    if all(label in (node, None) for node, label in graph.nodes(data="label")):
        _drop_attributes(graph, "label")
    _drop_attributes(graph, "id", "viz", "spells", "networkx_key")
    return convert_networkx(name, graph)


def read_gml(name: str, data: bytes) -> Table:
    """Read a GML file. Node labels become the ids if every node has a unique label."""
    with _translate_parse_errors("GML") as nx:
        # NetworkX rejects repeated edges unless the file declares a multigraph.
        text = re.sub(r"(?m)^\s*multigraph\s+\d", "", data.decode())
        text = re.sub(r"(?m)^\s*graph\s*\[", r"\g<0> multigraph 1 ", text, count=1)
        graph = nx.parse_gml(text, label=None)
    labels = dict(graph.nodes(data="label"))
    if len({str(label) for label in labels.values() if label is not None}) == len(graph):
        graph = nx.relabel_nodes(graph, {node: str(label) for node, label in labels.items()})
        for _, attributes in graph.nodes(data=True):
            del attributes["label"]
    _drop_attributes(graph, "graphics", "LabelGraphics")
    return convert_networkx(name, graph)


def read_pajek(name: str, data: bytes) -> Table:
    """Read a Pajek file. Vertex labels become the ids if they are unique."""
    sections = _split_pajek(data.decode())
    vertex_count = int(sections[0][0][1])
    check_table_size(BYTES_PER_NODE * vertex_count, "Check its number of vertices")
    with _translate_parse_errors("Pajek") as nx:
        listed = {words[0]: words for words in map(_split_words, sections[0][1])}
        numbers = range(vertex_count) if "0" in listed else range(1, vertex_count + 1)
        vertices = [listed.get(number, [number]) for number in map(str, numbers)]
        vertices = [words if len(words) > 1 else words * 2 for words in vertices]
        if len({words[1] for words in vertices}) < vertex_count:
            vertices = [[words[0], words[0], *words[2:]] for words in vertices]
        edges = [edge for section in sections[1:] for edge in _iter_pajek_edges(*section)]
        heading = f"*vertices {vertex_count}"
        graph = nx.parse_pajek([heading, *map(shlex.join, vertices), "*arcs", *edges])
    if len(graph) > vertex_count:
        raise ValueError(f"an edge has a vertex outside the {vertex_count:,} declared. Correct it")
    _drop_attributes(graph, "id", "x", "y", "shape")
    is_directed = any(lines and not words[0].startswith("*edges") for words, lines in sections[1:])
    return convert_networkx(name, graph, is_directed)


def _split_words(line: str) -> list[str]:
    return [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)]


def _split_pajek(text: str) -> list[tuple[list[str], list[str]]]:
    """Return (heading words, lines) for the vertex section of `text` and for each edge section."""
    sections: list[tuple[list[str], list[str]]] = []
    for line in map(str.strip, text.split("\n")):
        if line.startswith("*"):
            sections.append((line.lower().split(), []))
        elif line and not line.startswith("%") and sections:
            sections[-1][1].append(line)
    if sum(words[0] == "*network" for words, _ in sections) > 1:
        raise ValueError("it is a Pajek project of several networks. Save one network per file")
    vertices = next(section for section in sections if section[0][0] == "*vertices")
    return [vertices, *(s for s in sections if s[0][0].startswith(("*edges", "*arcs", "*matrix")))]


def _iter_pajek_edges(heading: list[str], lines: list[str]) -> Iterator[str]:
    """Yield one line per edge, because NetworkX reads only one section and no adjacency lists."""
    for number, line in enumerate(lines, 1):
        first, *others = words = line.split()
        if heading[0].endswith("list"):
            yield from (f"{first} {target}" for target in others)
        elif heading[0] == "*matrix":
            yield from (f"{number} {n} {value}" for n, value in enumerate(words, 1) if float(value))
        else:
            yield shlex.join(_split_words(line)) if len(words) > 2 else f"{line} 1"


def read_ntriples(name: str, data: bytes) -> Table:
    """Read N-Triples as the columns source, relation and target, with IRIs unbracketed."""
    from rdflib import URIRef
    from rdflib.exceptions import ParserError
    from rdflib.plugins.parsers.ntriples import W3CNTriplesParser

    class BlankNodeLabels(UserDict[str, str]):
        """Preserves the file's blank node labels, which RDFLib would replace with random ones."""

        def get(self, key: str, default: Any = None) -> Any:
            return key

    logging.getLogger("rdflib.term").setLevel(logging.ERROR)  # It logs each ill-typed literal.
    rows: list[list[str]] = []

    def add_triple(*terms: Any) -> None:
        rows.append([str(term) if isinstance(term, URIRef) else term.n3() for term in terms])

    sink: Any = SimpleNamespace(triple=add_triple)
    labels: Any = BlankNodeLabels()
    try:
        W3CNTriplesParser(sink).parsestring(data + b"\n", bnode_context=labels)
    except ParserError as error:
        cause = f"triple {len(rows) + 1:,} is not valid N-Triples"
        raise ValueError(f"{cause} ({quote_value(error, 100)}). Correct it") from None
    if not rows:
        raise ValueError(EMPTY_MESSAGE)
    frame = pl.DataFrame(rows, ["source", "relation", "target"], orient="row")
    note = f"{name} has relations, which are used only with --relation relation."
    return create_table(name, frame, has_header=False, notes=(note,), file_format="ntriples")


@contextmanager
def _translate_parse_errors(file_format: str) -> Iterator[Any]:
    """Yield the lazily imported NetworkX module, and convert its parse errors to ValueError."""
    import networkx as nx

    try:
        yield nx
    except (nx.NetworkXError, *PARSE_ERRORS) as error:
        raise ValueError(f"it is not {file_format} that NetworkX can parse ({error})") from None


def _drop_attributes(graph: Any, *names: str) -> None:
    """Remove the node and edge attributes `names`, which would otherwise become features."""
    for *_, attributes in (*graph.nodes(data=True), *graph.edges(data=True)):
        for name in names:
            attributes.pop(name, None)


def _create_frame(keys: list[str], view: Any, defaults: dict[str, Any] | None) -> pl.DataFrame:
    rows, defaults, columns = list(view(data=True)), defaults or {}, {}
    for index, key in enumerate(keys):
        columns[key] = pl.Series([str(row[index]) for row in rows], dtype=pl.String)
    names = dict.fromkeys([*defaults, *(name for row in rows for name in row[-1])])
    check_table_shape(len(rows), len(keys) + len(names))
    for name in names:
        values = [row[-1].get(name, defaults.get(name)) for row in rows]
        values = [v.tolist() if isinstance(v, np.ndarray | np.generic) else v for v in values]
        columns[make_unique_name(str(name), columns)] = pl.Series(values, strict=False)
    return pl.DataFrame(columns)
