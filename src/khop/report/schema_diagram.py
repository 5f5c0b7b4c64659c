"""The diagram of a database's tables and keys."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import networkx as nx
import numpy as np

from khop.data.dataset import Dataset
from khop.io.table import format_count
from khop.report.sections import Section
from khop.tables.database.schema import TableSchema

# In pixels.
BOX_WIDTH, HEADER_HEIGHT, LINE_HEIGHT, COLUMN_GAP, ROW_GAP, MARGIN = 184, 42, 16, 72, 14, 4
MAX_KEY_LINES = 12


class TableBox(NamedTuple):
    name: str
    subtitle: str
    lines: list[tuple[str, str]]
    """The role and the name of each key or time column."""
    x: int = 0
    y: int = 0

    @property
    def height(self) -> int:
        return HEADER_HEIGHT + LINE_HEIGHT * len(self.lines) + 8 * bool(self.lines)

    def get_line_y(self, role: str, name: str) -> int:
        """Return the middle of that line, or of the last line if it is not drawn."""
        index = (
            self.lines.index((role, name)) if (role, name) in self.lines else len(self.lines) - 1
        )
        return self.y + HEADER_HEIGHT + 4 + LINE_HEIGHT * index + LINE_HEIGHT // 2


@dataclass(frozen=True)
class SchemaDiagram(Section):
    MACRO, IS_WIDE, BOX_WIDTH = "schema_diagram", True, BOX_WIDTH
    entity: str
    boxes: list[TableBox]
    keys: list[tuple[str, str, str]]
    """Each foreign key's child table, name and parent table."""

    @cached_property
    def size(self) -> tuple[int, int]:
        width = max(box.x for box in self.boxes) + BOX_WIDTH + COLUMN_GAP // 2
        return width, max(box.y + box.height for box in self.boxes) + MARGIN

    @property
    def arrows(self) -> list[tuple[str, str]]:
        """The SVG path and the description of each foreign key."""
        boxes, arrows = {box.name: box for box in self.boxes}, []
        for child_name, key, parent_name in self.keys:
            child, parent = boxes[child_name], boxes[parent_name]
            # An endpoint is on its box's right border (1), unless the other box is to the left.
            sign1, sign2 = (-1 if parent.x < child.x else 1), (-1 if child.x < parent.x else 1)
            x1, x2 = child.x + BOX_WIDTH * (sign1 > 0), parent.x + BOX_WIDTH * (sign2 > 0)
            y1, y2 = child.get_line_y("FK", key), parent.y + HEADER_HEIGHT // 2
            c1, c2 = x1 + sign1 * COLUMN_GAP // 2, x2 + sign2 * COLUMN_GAP // 2
            path = f"M{x1} {y1}C{c1} {y1} {c2} {y2} {x2 + 7 * sign2} {y2}"
            arrows.append((path, f"{child_name}.{key} → {parent_name}"))
        return arrows


def plot_schema(dataset: Dataset, entity: str) -> SchemaDiagram:
    """Draw the tables in columns by their distance from `entity`, so no arrow crosses a table."""
    assert dataset.schema.database
    schemas, keys = dataset.schema.database.tables, sorted(dataset.graph.edge_types)
    boxes = {
        name: _create_box(name, schemas[name], len(nodes), nodes.time is not None)
        for name, nodes in sorted(dataset.graph.node_types.items())
    }
    graph = nx.Graph((child, parent) for child, _, parent in keys)
    graph.add_nodes_from(boxes)
    layers = [sorted(layer) for layer in nx.bfs_layers(graph, entity)]
    unlinked = sorted(boxes.keys() - {name for layer in layers for name in layer})
    centres = {entity: 0.0}
    for index, layer in enumerate(filter(None, [*layers, unlinked])):
        # Each table is as near as possible to the mean height of its neighbours on the left.
        targets = {
            name: float(np.mean([centres[n] for n in graph[name] if n in centres] or [0]))
            for name in layer
        }
        layer.sort(key=targets.__getitem__)
        heights = np.array([boxes[name].height for name in layer])
        offsets = (heights + ROW_GAP).cumsum() - heights / 2
        shifts = np.array([targets[name] for name in layer]) - offsets
        shifts = (np.maximum.accumulate(shifts) + np.minimum.accumulate(shifts[::-1])[::-1]) / 2
        for name, centre in zip(layer, (offsets + shifts).tolist(), strict=True):
            x, centres[name] = MARGIN + index * (BOX_WIDTH + COLUMN_GAP), centre
            boxes[name] = boxes[name]._replace(x=x, y=round(centre - boxes[name].height / 2))
    top = min(box.y for box in boxes.values()) - MARGIN
    caption = (
        "The highlighted table's rows are predicted. PK is a primary key, and a foreign key (FK) "
        "points to its parent table. A row is an input from its time on."
    )
    shifted = [box._replace(y=box.y - top) for box in boxes.values()]
    return SchemaDiagram("Schema", caption, entity, shifted, keys)


def _create_box(name: str, schema: TableSchema, row_count: int, is_timed: bool) -> TableBox:
    lines = [("PK", "+".join(schema.primary_key))] if schema.primary_key else []
    lines += [("time", schema.time_column or "(from its parents)")] if is_timed else []
    keys = [("FK", key.name) for key in schema.foreign_keys]
    if len(keys) > MAX_KEY_LINES:
        keys[MAX_KEY_LINES - 1 :] = [("FK", f"({len(keys) - MAX_KEY_LINES + 1} more)")]
    return TableBox(name, format_count(row_count, "row"), lines + keys)
