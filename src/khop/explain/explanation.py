"""The `Explanation` class and its export to text, JSON, SVG and HTML."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from torch import Tensor

from khop.errors import DataError, OptionError
from khop.graph.devices import CPU
from khop.io.table import format_values, normalize_name, quote_value
from khop.models.heads import Heads
from khop.persistence.outputs import check_file_output, write_file
from khop.report import render_template
from khop.report.sections import Report, Section, TableSection, format_number
from khop.tables.join import TEXT_IDS_HINT

MAX_PRINTED_ROWS, MAX_DRAWN_ROWS = 8, 16
EXPORT_METHODS = {".json": "to_json", ".svg": "to_svg", ".html": "to_html"}
PLOT_ORIGIN, PLOT_SIZE = np.array([70, 40]), np.array([500, 355])  # In pixels.


def check_explanation_file(file: Path, input_paths: Iterable[Path], force: bool) -> None:
    if file.suffix.lower() not in EXPORT_METHODS:
        raise OptionError(f"{file}: an explanation is written as .json, .svg or .html.")
    check_file_output(file, input_paths, force)


def get_id_index(ids: pl.Series, name: str, noun: str) -> int:
    if (index := ids.index_of(name)) is None:
        raise DataError(f"There is no {noun} {quote_value(name)} in the tables. {TEXT_IDS_HINT}")
    return index


@dataclass(frozen=True)
class ExplainedPrediction:
    values: dict[str, Any]
    quantity: str
    """The quantity whose change an effect measures, such as the log-odds."""

    @classmethod
    def from_scores(
        cls, heads: Heads, label: str | None, scores: Tensor, occluded_scores: Tensor
    ) -> tuple[Self, np.ndarray]:
        """Return the prediction for `scores`, and `quantity` for each row of `occluded_scores`."""
        matches = [
            columns
            for columns in heads.split(scores, occluded_scores)
            if label is None or normalize_name(columns[0].label.name) == normalize_name(label)
        ]
        if not matches:
            hint = f"Choose one of {format_values([head.label.name for head in heads], 12)}."
            raise OptionError(f"The model has no label {quote_value(label)}. {hint}")
        head, scores, occluded_scores = matches[0]
        values, y_pred = {"label": head.label.name}, head.predict(scores)[0]
        if head.is_regression:
            values["predicted"] = float(y_pred[0])
            return cls(values, "the prediction"), head.predict(occluded_scores)[:, 0]
        top_class, logits = int(y_pred.argmax()), (occluded_scores + head.intercept[CPU]).double()
        log_odds, class_name = logits[:, top_class].clone(), head.label.classes[top_class]
        if head.label.task == "classify":
            logits[:, top_class] = -np.inf
            log_odds -= logits.logsumexp(1)
        values |= {"predicted": class_name, "probability": float(y_pred[top_class])}
        return cls(values, "its log-odds"), log_odds.numpy()

    def __str__(self) -> str:
        values = self.values
        if "score" in values:
            return f"has the score {format_number(values['score'])}"
        prefix = f"has {quote_value(values['label'])} predicted as"
        if (probability := values.get("probability")) is None:
            return f"{prefix} {format_number(values['predicted'])}"
        return f"{prefix} {quote_value(values['predicted'])}, with probability {probability:.3f}"


@dataclass(frozen=True, repr=False)
class Explanation:
    """The data frames `nodes`, `edges` and `columns` are sorted by the magnitude of `effect`,
    which is the decrease in the prediction when that node, edge or column is removed."""

    subject: str
    prediction: ExplainedPrediction
    nodes: pl.DataFrame
    edges: pl.DataFrame
    columns: pl.DataFrame
    seed_ids: tuple[str, ...] = ()
    input_paths: tuple[Path, ...] = ()

    @classmethod
    def from_occlusions(
        cls,
        subject: str,
        prediction: ExplainedPrediction,
        occlusions: list[dict[str, Any]],
        outputs: np.ndarray,
        seed_ids: tuple[str, ...] = (),
    ) -> Self:
        """`occlusions` lists the nodes, edges and columns that were removed for `outputs[1:]`."""
        frames = [pl.DataFrame(table, dict.fromkeys(table, pl.String)) for table in occlusions]
        effects = np.split((outputs[0] - outputs[1:]).astype(float), np.cumsum([*map(len, frames)]))
        nodes, edges, columns = (
            frame.with_columns(effect=effect)[np.argsort(-abs(effect), kind="stable")]
            for frame, effect in zip(frames, effects, strict=False)
        )
        return cls(subject, prediction, nodes, edges, columns, seed_ids)

    def with_input_paths(self, paths: Iterable[Path]) -> Self:
        """Return a copy whose `save` method raises an error instead of overwriting `paths`."""
        return replace(self, input_paths=tuple(path.expanduser().resolve() for path in paths))

    def to_dict(self) -> dict[str, Any]:
        tables = {name: frame.to_dicts() for name, frame in self._tables.items()}
        prediction = self.prediction.values | {"effect_on": self.prediction.quantity}
        return {"subject": self.subject, **prediction, **tables}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, ensure_ascii=False)

    def to_svg(self) -> str:
        """Return an SVG image of the edges with the largest effects."""
        return render_template("neighbourhood.svg", layout=self._compute_layout())

    def to_html(self) -> str:
        sections: list[Section] = []
        for name, frame in self._tables.items():
            if rows := [
                (*row[:-1], f"{row[-1]:+.3g}")
                for row in frame[:MAX_DRAWN_ROWS].fill_null("").rows()
            ]:
                sections.append(TableSection(name.capitalize(), "", frame.columns, rows))
        report = Report(self.subject, self._get_header_lines(), sections)
        return render_template("report.html", report=report, layout=self._compute_layout())

    def save(self, file: str | PathLike[str], *, force: bool = False) -> None:
        """Write `file` as .json, .svg or .html. Overwriting an existing file requires `force`."""
        check_explanation_file(path := Path(file), self.input_paths, force)
        write_file(path, getattr(self, EXPORT_METHODS[path.suffix.lower()])().encode(), force)

    def __repr__(self) -> str:
        lines = self._get_header_lines()
        for name, frame in self._tables.items():
            rows = [
                f"{row[-1]:+10.3g}  {' – '.join(quote_value(x) for x in row[:-1] if x is not None)}"
                for row in frame.head(MAX_PRINTED_ROWS).rows()
            ]
            lines += ["", f"{'Effect':>10}  {name.capitalize()}", *rows] if rows else []
        return "\n".join(lines)

    _repr_svg_ = to_svg

    @property
    def _tables(self) -> dict[str, pl.DataFrame]:
        return {"nodes": self.nodes, "edges": self.edges, "columns": self.columns}

    def _get_header_lines(self) -> list[str]:
        return [
            f"{self.subject} {self.prediction}.",
            f"An effect is how much lower {self.prediction.quantity} would be without that item.",
        ]

    def _compute_layout(self) -> dict[str, list[tuple[Any, ...]]]:
        edges = self.edges.head(MAX_DRAWN_ROWS if self.seed_ids else 6 * MAX_DRAWN_ROWS).rows()
        if edges or self.seed_ids:
            return _compute_graph_layout(edges, self.seed_ids)
        return _compute_graph_layout([], self.nodes["node"][:MAX_DRAWN_ROWS].to_list())


def _compute_graph_layout(
    edges: Sequence[tuple[str, str, float]], highlighted: Sequence[str]
) -> dict[str, list[tuple[Any, ...]]]:
    """Return nodes as (x, y, name, is_highlighted) and edges as (x1, y1, x2, y2, weight)."""
    import networkx as nx  # Slow to import.

    graph = nx.Graph([edge[:2] for edge in edges])
    graph.add_nodes_from(highlighted)
    if len(graph) > 2 and nx.is_connected(graph):
        layout = nx.kamada_kawai_layout(graph)
    else:
        layout = nx.spring_layout(graph, k=1, seed=0)
    points = np.array(list(layout.values())).reshape(-1, 2)
    extent = np.ptp(points, axis=0).clip(1e-9) if len(points) else 1
    points = (points - (points.min(0, initial=np.inf) + extent / 2)) / extent + 0.5
    pixels = dict(zip(layout, (PLOT_ORIGIN + PLOT_SIZE * points).round(1).tolist(), strict=True))
    draw_order = sorted(pixels.items(), key=lambda item: item[0] in highlighted)
    max_effect = max((abs(edge[2]) for edge in edges), default=0) or 1
    return {
        "nodes": [(x, y, name, name in highlighted) for name, (x, y) in draw_order],
        "edges": [(*pixels[u], *pixels[v], round(w / max_effect, 2)) for u, v, w in edges],
    }
