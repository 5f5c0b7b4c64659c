"""The attention weights of a model of records, as a table of edges."""

import numpy as np
import polars as pl

from khop.errors import OptionError
from khop.models.graphs.loader import GraphLoader
from khop.models.graphs.network import TrainedGraphNetwork
from khop.tables.graphs.records import RECORD_NODE_TYPE
from khop.tasks.graphs.search_space import ATTENTION_MODELS


def compute_attention_table(
    networks: list[TrainedGraphNetwork], loader: GraphLoader
) -> pl.DataFrame:
    """Return a row for each unmasked node pair, by record, from a GCT if `networks` has one."""
    networks = [n for model in ATTENTION_MODELS for n in networks if n.config.model == model]
    if not (networks and (vocabulary := loader.schema.vocabulary)):
        raise OptionError(
            "--attention needs a model of records with no --edges, fitted with --model auto, "
            "transformer or gct."
        )
    frames, encoder = [], networks[0].load_module(loader).encoder
    for rows, batch in networks[0].iterate_batches(loader):
        source, target = batch.graph.source.numpy(), batch.graph.target.numpy()
        values = {
            "row": rows.repeat(batch.graph.sizes.numpy())[target],
            "source": batch.nodes[source],
            "target": batch.nodes[target],
            "attention": encoder.compute_attention(batch).numpy(force=True),
        }
        prior = {} if batch.prior is None else {"prior": batch.prior.numpy(force=True)}
        frames.append(pl.DataFrame(values | prior))
    pairs, nodes = pl.concat(frames).sort("row", maintain_order=True), loader.graph.nodes
    # The record node has the index -1, so its name and type come last.
    by_suffix = {"": pl.concat([nodes.ids.to_series(), pl.Series([f"({RECORD_NODE_TYPE})"])])}
    if loader.schema.node_type:
        types = pl.Series([*vocabulary.types, RECORD_NODE_TYPE])
        by_suffix["_type"] = types[np.append(nodes.attributes["type"], -1)]
    columns = [
        names.gather(pairs[endpoint]).alias(endpoint + suffix)
        for suffix, names in by_suffix.items()
        for endpoint in ("source", "target")
    ]
    columns.extend(pairs.drop("row", "source", "target"))
    ids = loader.ids.gather(pairs["row"])
    is_duplicate = ids.name in [column.name for column in columns]
    return pl.DataFrame([ids.alias(ids.name + "_id" * is_duplicate), *columns])
