"""The commands that train a model, and those that inspect or prepare its input."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import khop
from khop.cli.app import FLATTEN, AsJson, Flag, Force, app, open_logger, print_json, print_text
from khop.cli.inputs import (
    DatabaseInputArguments,
    GraphInputArguments,
    InspectInputArguments,
    LinkInputArguments,
    NodeInputArguments,
    ReadArguments,
)
from khop.options.embeddings import EmbedOptions
from khop.options.graphs import GraphOptions
from khop.options.links import LinkOptions
from khop.options.nodes import NodeOptions
from khop.options.rows import RowOptions
from khop.options.tables import TableOptions
from khop.options.training import RunOptions
from khop.options.values import validate_options
from khop.utils.resources import limit_thread_pools

EDGES_HELP = "The edge table: a file or a directory of shards."
ENCODING_HELP = "The encoding of text files that are not Unicode, such as cp1251."
MULTI_VALUE = Parameter(consume_multiple=True)  # As in --fanout 15 10 5.
fit = App(name="fit", help="Train a model and save the run.", default_parameter=MULTI_VALUE)
app.command(fit)


@dataclass(kw_only=True)
class OutputArguments:
    out: Path
    """The run directory to write."""
    force: Force = False
    resume: Flag = False
    """Resume the same command from its checkpoint. The result equals an uninterrupted run's."""
    as_json: AsJson = False


@fit.command(name="nodes")
def fit_nodes(
    *,
    inputs: Annotated[NodeInputArguments | None, FLATTEN] = None,
    output: Annotated[OutputArguments, FLATTEN],
    options: Annotated[NodeOptions | None, FLATTEN] = None,
) -> None:
    """Predict a label for every node.

    Example: `khop fit nodes --edges edges.csv --nodes nodes.csv --label churned --out run`
    """
    _fit_and_save("NodePredictor", options or NodeOptions(), inputs, output)


@fit.command(name="links")
def fit_links(
    *,
    inputs: Annotated[LinkInputArguments | None, FLATTEN] = None,
    output: Annotated[OutputArguments, FLATTEN],
    options: Annotated[LinkOptions | None, FLATTEN] = None,
) -> None:
    """Predict links in a homogeneous graph, a bipartite graph or a knowledge graph.

    Example: `khop fit links --edges purchases.csv --bipartite --time bought_at --out run`
    """
    _fit_and_save("LinkPredictor", options or LinkOptions(), inputs, output)


@fit.command(name="graphs")
def fit_graphs(
    *,
    inputs: Annotated[GraphInputArguments, FLATTEN],
    output: Annotated[OutputArguments, FLATTEN],
    options: Annotated[GraphOptions | None, FLATTEN] = None,
) -> None:
    """Predict a label for every graph, molecule or record.

    Example: `khop fit graphs --graphs molecules.csv --smiles smiles --label toxic --out run`
    """
    _fit_and_save("GraphPredictor", options or GraphOptions(), inputs, output)


@fit.command(name="rows")
def fit_rows(
    *,
    inputs: Annotated[DatabaseInputArguments | None, FLATTEN] = None,
    output: Annotated[OutputArguments, FLATTEN],
    options: Annotated[RowOptions | None, FLATTEN] = None,
) -> None:
    """Forecast or predict a label for the rows of one table in a database.

    Example: `khop fit rows --database shop.sqlite --table orders --label returned --out run`
    """
    _fit_and_save("RowPredictor", options or RowOptions(), inputs, output)


@app.command(default_parameter=MULTI_VALUE)
def embed(
    *,
    inputs: Annotated[NodeInputArguments | None, FLATTEN] = None,
    output: Annotated[OutputArguments, FLATTEN],
    options: Annotated[EmbedOptions | None, FLATTEN] = None,
) -> None:
    """Learn an embedding for every node, without labels.

    Example: `khop embed --edges edges.csv --dim 64 --out run`
    """
    _fit_and_save("Embedder", options or EmbedOptions(), inputs, output)


def _fit_and_save(
    class_name: str,
    options: RunOptions,
    inputs: ReadArguments | None,
    output: OutputArguments,
) -> None:
    limit_thread_pools(validate_options(options).threads)
    from khop.persistence.outputs import RUN_FORMAT, get_checkpoint_directory
    from khop.training.distributed import init_process_group

    inputs, out = inputs or NodeInputArguments(), output.out
    is_rank_zero = init_process_group().rank == 0
    if is_rank_zero:
        RUN_FORMAT.check_destination(out, inputs.paths, output.force)
    checkpoint_directory = get_checkpoint_directory(out)
    with open_logger(options.quiet or not is_rank_zero) as logger:
        model = getattr(khop, class_name)(**vars(options))
        data = inputs.read()
        if is_rank_zero and data.database:  # A directory's tables are known only now.
            RUN_FORMAT.check_destination(out, data.paths, output.force)
        try:
            model.fit(data, checkpoint=checkpoint_directory, resume=output.resume)
        except KeyboardInterrupt:
            if checkpoint_directory.exists():
                logger.info("Interrupted. To continue, repeat the command with --resume.")
            raise
        model.save(out, force=output.force)
    if is_rank_zero:
        if output.as_json:
            print_json(model.metrics_)
        elif not options.quiet:
            print_text(model.summary())
        names = sorted(path.name for path in out.iterdir() if path.name in RUN_FORMAT.entry_names)
        logger.info(f"Wrote {', '.join(names)} to {out}")


@app.command
def inspect(
    *,
    inputs: Annotated[InspectInputArguments | None, FLATTEN] = None,
    as_json: AsJson = False,
    options: Annotated[TableOptions | None, FLATTEN] = None,
) -> None:
    """Show the inferred schema and graph statistics, without training.

    Example: `khop inspect --edges edges.csv --nodes nodes.csv --label churned`

    With --database, --json prints the schema in the form that --schema reads.
    """
    with open_logger(quiet=False):
        data = (inputs or InspectInputArguments()).read()
        inspection = khop.inspect(data, **vars(options or TableOptions()))
        print_json(inspection.to_dict()) if as_json else print_text(inspection)


@app.command
def prepare(
    *,
    edges: Annotated[Path | None, Parameter(help=EDGES_HELP)] = None,
    nodes: Annotated[tuple[Path, ...], Parameter(help="A node table; repeatable.")] = (),
    database: Annotated[str | None, Parameter(help="A database, instead of --edges.")] = None,
    schema: Annotated[Path | None, Parameter(help="A JSON file of the database's keys.")] = None,
    out: Annotated[Path, Parameter(help="The store to write.")],
    force: Force = False,
    quiet: Annotated[bool, Parameter(help="Print only errors.")] = False,
    encoding: Annotated[str | None, Parameter(help=ENCODING_HELP)] = None,
    options: Annotated[TableOptions | None, FLATTEN] = None,
) -> None:
    """Convert tables of any size into an on-disk store, for use with --store.

    Example: `khop prepare --edges edges/ --nodes nodes.parquet --label churned --out store`
    """
    inputs: dict[str, Any] = {"database": database, "schema": schema, "encoding": encoding}
    table_options = {**vars(options or TableOptions()), **inputs}
    with open_logger(quiet) as logger:
        khop.prepare(edges, nodes, out=out, force=force, quiet=quiet, **table_options)
    logger.info(f"Wrote the store to {out}")
