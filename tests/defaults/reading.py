"""Helpers for the tests of file formats."""

import io

import khop


def write_file(directory, name, content):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def to_bytes(write, **options):
    write(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def read_edges(path, nodes=None, **options):
    return khop.read(path, nodes, **options).edges.frame


def read_nodes(source, **options):
    return khop.read(nodes=source, **options).nodes[0].frame


def get_graph_line(data, **options):
    """Return the first line of `khop.inspect(data)`, such as `Graph: 3 nodes, 2 edges ...`."""
    return str(khop.inspect(data, **options)).partition("\n")[0]
