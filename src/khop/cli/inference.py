"""The commands that apply a trained model: `predict` and `explain`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import khop
from khop.cli.app import FLATTEN, AsJson, Flag, Force, app, open_logger, print_json, print_text
from khop.cli.inputs import AnyInputArguments
from khop.errors import OptionError
from khop.options.tables import ReadOptions
from khop.options.training import ProcessOptions
from khop.options.values import get_overrides, validate_options
from khop.utils.resources import limit_thread_pools

if TYPE_CHECKING:
    from polars import DataFrame

    from khop.io.paged_table import PagedTable
    from khop.tables import Data

RunDirectory = Annotated[Path, Parameter(help="A run directory from `khop fit` or `khop embed`.")]
COMPATIBLE_OPTIONS = {"embeddings": ("only", "pairs"), "top": ("nearest", "pairs")}
EXPLAIN_USAGE = {
    "nodes": "--node ID",
    "links": "--link SOURCE TARGET",
    "graphs": "--graph ID",
    "rows": "--row KEY",
}


@dataclass(kw_only=True)
class PredictArguments:
    pairs: Path | None = None
    """A table of node pairs to score. Models other than link models give the embeddings' cosine
    similarity. With --top, each row names one endpoint, and the other is predicted."""
    top: int | None = None
    """The number of new links per source, or of nodes for --nearest. Default: 10."""
    embeddings: Flag = False
    """Write the embedding of each node or graph, or with --pairs of each pair."""
    nearest: tuple[str, ...] = ()
    """List the nearest neighbours of this node in embedding space; repeatable."""
    attention: Flag = False
    """Write a transformer's or GCT's attention weights within each record, as an edge table."""
    only: tuple[str, ...] = ()
    """Predict only these nodes: an id, or the path of a table of ids; repeatable."""
    at: str | None = None
    """For a database, the cutoff time of the forecast. Default: the time of its latest row."""

    def __post_init__(self) -> None:
        names = set(self._get_names())
        allowed = [{name, other} for name, others in COMPATIBLE_OPTIONS.items() for other in others]
        if len(names) > 1 and names not in allowed:
            raise OptionError(f"--{' and --'.join(sorted(names))} cannot be combined. Choose one.")

    def _get_names(self) -> list[str]:
        """Return the names of the options that are set."""
        return [name for name, value in vars(self).items() if value or type(value) is int]

    @property
    def paths(self) -> list[Path]:
        # Unlike `Path.is_file`, `os.path.isfile` accepts an id that is too long for a file name.
        return [Path(path) for path in (self.pairs, *self.only) if path and os.path.isfile(path)]  # noqa: PTH113

    def outputs_embeddings(self, model: Any) -> bool:
        """Return whether the output of `model` is one embedding for each node or graph."""
        is_other_output = self.pairs or self.nearest or self.attention
        return not is_other_output and (self.embeddings or model.NAME == "embeddings")

    def compute_result(self, model: Any, data: "Data") -> "DataFrame | PagedTable":
        from khop.tables.queries import OnlyArgument
        from khop.tables.sources import with_encoding

        pairs = with_encoding(self.pairs, data.encoding)
        if model.NAME == "rows":
            if unused := [name for name in self._get_names() if name != "at"]:
                raise OptionError(
                    f"--{unused[0]} does not apply to a model of a database. Omit it."
                )
            return model.predict(data, self.at)
        if self.at:
            raise OptionError("--at needs a model from `khop fit rows`.")
        is_node_level = model.NAME in ("nodes", "embeddings")
        if self.only and not is_node_level:
            raise OptionError("--only needs a node-level model. Filter the input table instead.")
        if self.attention:
            if not hasattr(model, "attention"):
                raise OptionError("--attention needs a model from `khop fit graphs`.")
            return model.attention(data)
        if self.nearest:
            top = 10 if self.top is None else self.top
            return khop.nearest(model.embed(data), self.nearest, top)
        if model.NAME == "links":
            if self.embeddings:
                return model.embed(data, pairs)
            return model.predict(data, pairs, self.top)
        if self.top is not None:
            raise OptionError("--top needs --nearest, or a model from `khop fit links`.")
        if self.pairs:
            pair_function = khop.pair_embeddings if self.embeddings else khop.pair_scores
            return pair_function(model.embed(data), pairs)
        method = model.embed if self.embeddings else model.predict
        paths = filter(os.path.isfile, self.only)
        files: dict[str, Any] = {path: with_encoding(Path(path), data.encoding) for path in paths}
        only = [OnlyArgument(text, files.get(text)) for text in self.only]
        return method(data, only or None, paged=True) if is_node_level else method(data)


@app.command
def predict(
    run: RunDirectory,
    /,
    *,
    inputs: Annotated[AnyInputArguments | None, FLATTEN] = None,
    out: Annotated[Path, Parameter(help="The output file: .csv, .parquet, .xlsx or .vec.")],
    force: Force = False,
    as_json: AsJson = False,
    arguments: Annotated[PredictArguments | None, FLATTEN] = None,
    read_options: Annotated[ReadOptions | None, FLATTEN] = None,
    process: Annotated[ProcessOptions | None, FLATTEN] = None,
) -> None:
    """Apply a trained model to the same or new tables.

    Example: `khop predict run --edges new_edges.csv --nodes new_nodes.csv --out predictions.csv`
    """
    inputs, arguments = inputs or AnyInputArguments(), arguments or PredictArguments()
    limit_thread_pools(validate_options(process := process or ProcessOptions()).threads)
    from khop.io.table import format_count
    from khop.persistence.outputs import check_table_output, write_file

    check_table_output(out, [*inputs.paths, *arguments.paths], force)
    with open_logger(process.quiet) as logger:
        model = _load_model(run, read_options, process)
        if out.suffix.lower() == ".vec" and not arguments.outputs_embeddings(model):
            raise OptionError(
                f"{out}: the .vec format stores only node embeddings. Write .csv or .parquet, or "
                "pass --embeddings without --pairs."
            )
        check_table_output(out, (data := inputs.read()).paths, force)  # A directory's tables.
        table = arguments.compute_result(model, data)
        write_file(out, table, force)
    logger.info(f"Wrote {format_count(len(table), 'row')} to {out}")
    if as_json:
        print_json({"out": str(out), "rows": len(table)})


@dataclass(kw_only=True)
class ExplainArguments:
    node: str | None = None
    """The id of the node to explain."""
    link: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = ()
    """The link to explain: its source, its target, and its relation if it has one."""
    graph: str | None = None
    """The id of the graph to explain, or a molecule's SMILES."""
    row: str | None = None
    """For a database, the primary key of the row to explain. Join a composite key with +."""
    at: str | None = None
    """With --row, the cutoff time of the forecast. Default: that of the latest row."""
    label: str | None = None
    """The label to explain, for a model with several. Default: the first."""

    def compute_explanation(self, model: Any, data: "Data") -> Any:
        if model.NAME not in EXPLAIN_USAGE:
            raise OptionError("Embeddings cannot be explained. Try `khop predict --nearest`.")
        option = model.NAME.removesuffix("s")
        names = {name for name, value in vars(self).items() if value} - {"label"}
        names -= {"at"} if option == "row" else set()
        if names != {option} or (self.link and (self.label or len(self.link) not in (2, 3))):
            raise OptionError(f"This is a {option} model. Pass {EXPLAIN_USAGE[model.NAME]}.")
        if self.row:
            return model.explain(data, self.row, self.at, self.label)
        if self.link:
            return model.explain(data, *self.link)
        return model.explain(data, getattr(self, option), self.label)


@app.command
def explain(
    run: RunDirectory,
    /,
    *,
    inputs: Annotated[AnyInputArguments | None, FLATTEN] = None,
    arguments: Annotated[ExplainArguments | None, FLATTEN] = None,
    out: Annotated[Path | None, Parameter(help="An output file: .svg, .html or .json.")] = None,
    force: Force = False,
    as_json: AsJson = False,
    read_options: Annotated[ReadOptions | None, FLATTEN] = None,
    process: Annotated[ProcessOptions | None, FLATTEN] = None,
) -> None:
    """Attribute a prediction to neighbours, edges and feature columns, or to a database's rows.

    Example: `khop explain run --edges edges.csv --nodes nodes.csv --node ann --out why.svg`
    """
    inputs, arguments = inputs or AnyInputArguments(), arguments or ExplainArguments()
    limit_thread_pools(validate_options(process := process or ProcessOptions()).threads)
    from khop.explain.explanation import check_explanation_file

    if out:
        check_explanation_file(out, inputs.paths, force)
    with open_logger(process.quiet):
        model = _load_model(run, read_options, process)
        explanation = arguments.compute_explanation(model, inputs.read())
    if out:
        explanation.save(out, force=force)
    print_json(explanation.to_dict()) if as_json else print_text(explanation)


def _load_model(run: Path, read_options: ReadOptions | None, process: ProcessOptions) -> Any:
    read_overrides = get_overrides(read_options or ReadOptions(), ReadOptions)
    return khop.load(run).set_params(**read_overrides, **vars(process))
