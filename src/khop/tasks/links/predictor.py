"""The estimator behind `khop fit links`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import polars as pl

from khop.data.graph_data import GraphData
from khop.data.inspection import describe_dataset
from khop.data.link_queries import LinkQueries, read_link_queries
from khop.data.links import HELD_OUT_TABLES
from khop.data.loading import fit_edge_scales, fit_link_dataset
from khop.errors import DataError, OptionError
from khop.explain.explanation import ExplainedPrediction, Explanation
from khop.explain.occlusion import OcclusionBatch
from khop.io.table import format_count, quote_value
from khop.model_selection.ensemble import Ensemble
from khop.models.links.heuristics import HEURISTIC_TYPES
from khop.models.links.history import LinkHistory
from khop.models.links.network import EMBEDDING_TABLE_MODELS, TrainedLinkNetwork
from khop.models.node_vocabulary import check_known_nodes
from khop.options.links import LinkOptions
from khop.options.values import check_top
from khop.tables import Data
from khop.tables.join import TEXT_IDS_HINT
from khop.tables.node_types import NODE_TABLE_ARGUMENTS
from khop.tables.sources import Source
from khop.tasks.base import SupervisedEstimator, Task
from khop.tasks.embeddings.vectors import to_embedding_frame
from khop.tasks.links import predictions
from khop.tasks.links.splits import TRAIN, split_links
from khop.tasks.links.task import LinkModel, LinkTask, create_scorer
from khop.training.context import Context
from khop.utils.fork_guard import fork_safe


class _LinkInputs(NamedTuple):
    graph: GraphData
    history: LinkHistory
    """`graph` and `history` include any training edges that were added."""
    input_history: LinkHistory
    ensemble: Ensemble
    context: Context

    def read_queries(self, pairs: Source, has_one_endpoint: bool = False) -> LinkQueries:
        queries = read_link_queries(pairs, self.graph, has_one_endpoint)
        self.context.log(*queries.notes)
        return queries


@dataclass(kw_only=True, repr=False, eq=False)
class LinkPredictor(SupervisedEstimator, LinkOptions):
    """Scores pairs of nodes, and recommends new links.

    Keyword arguments are the options of `khop fit links`. After `fit`, `metrics_` holds the
    metrics, `split_` the split of each edge row, and `notes_` the notes about the tables.
    """

    NAME, COMMAND, MODEL_TYPE = "links", "fit links", LinkModel
    MEMBER_TYPES: ClassVar = {"network": TrainedLinkNetwork, **HEURISTIC_TYPES}
    INPUTS: ClassVar = {"edges", "store", *NODE_TABLE_ARGUMENTS, *HELD_OUT_TABLES}
    EXTRA_MODELS = EMBEDDING_TABLE_MODELS
    quiet: bool = True

    def _create_task(self, data: Data, options: Self, context: Context) -> Task:
        dataset = fit_link_dataset(data := data.load_into_memory(), options)
        is_train = (split := split_links(dataset, options.seed)).codes == TRAIN
        if options.weight or options.edge_features:  # Fit their encoders on training links only.
            dataset = fit_link_dataset(data, options, is_train)
        dataset = fit_edge_scales(dataset, is_train & ~dataset.graph.edges.is_dislike)
        dataset.notes.extend(split.notes)
        context.log_to_report(*describe_dataset(dataset))
        return LinkTask(dataset, options, context, split)

    @fork_safe
    def predict(
        self, data: Data, pairs: Source | None = None, top: int | None = None
    ) -> pl.DataFrame:
        """Score `pairs`, or else list the `top` new links of every source, 10 by default.

        With both, each row of `pairs` names one endpoint, and gets a list for the other. The
        history is every edge in `data`, plus the training edges if `data` lacks most of them.
        """
        top = predictions.DEFAULT_TOP if top is None and pairs is None else top
        with self._open_inputs(data) as inputs:
            scorer = create_scorer(inputs.ensemble, inputs.history)
            if top is None:
                queries = inputs.read_queries(pairs)
                scores = scorer.score_links(predictions.to_triples(queries))
                return predictions.append_column(queries, pl.Series("score", scores.numpy()))
            if pairs is None:
                query_rows: Any = predictions.get_default_queries(inputs.input_history)
            else:
                query_rows = inputs.read_queries(pairs, has_one_endpoint=True)
            return predictions.recommend(scorer, inputs.history, query_rows, check_top(top))

    @fork_safe
    def embed(self, data: Data, pairs: Source | None = None) -> pl.DataFrame:
        """Return the highest-weighted network's node embeddings, or their products for `pairs`.

        For a bipartite graph, the column `side` has each node's type.
        """
        with self._open_inputs(data) as inputs:
            history, space = inputs.history, inputs.input_history.space
            z = inputs.ensemble.networks[0].create_scorer(history).z.cpu()
            ids = history.graph.nodes.ids
            if pairs is not None:
                queries = inputs.read_queries(pairs)
                products = z[queries.edge_index].prod(0)
                return predictions.append_column(queries, pl.Series("embedding", products.numpy()))
            sizes = len(space.sources), len(space.targets)
            if not space.is_bipartite:
                return to_embedding_frame(ids[: sizes[0]], z[: sizes[0]])
            nodes = np.r_[: sizes[0], history.space.targets.start + np.arange(sizes[1])]
            frame = to_embedding_frame(ids.to_series().gather(nodes).alias("id"), z[nodes])
            node_types = np.repeat([str(history.schema.source), str(history.schema.target)], sizes)
            return frame.insert_column(1, pl.Series("side", node_types))

    @fork_safe
    def explain(self, data: Data, source: Any, target: Any, relation: Any = None) -> Explanation:
        """Estimate how nodes, edges and columns affect the score of `source` → `target`."""
        with self._open_inputs(data) as inputs:
            schema = inputs.history.schema
            if (relation is None) != (schema.relation is None):
                problem = "needs the link's relation" if schema.relation else "has no relations"
                raise OptionError(f"This model {problem}. Pass source, target and any relation.")
            values = {schema.source: source, schema.target: target, schema.relation: relation}
            frame = pl.DataFrame({name: [str(value)] for name, value in values.items() if name})
            if (queries := read_link_queries(frame, inputs.graph, False)).notes:
                raise DataError(f"One of the endpoints is not in the tables. {TEXT_IDS_HINT}")
            link = predictions.to_triples(queries)
            return _explain_link(inputs, link).with_input_paths(data.paths)

    @contextmanager
    def _open_inputs(self, data: Data) -> Iterator[_LinkInputs]:
        with self._open_dataset(data) as (dataset, context):
            vocabulary, saved = self._model.vocabulary, self._model.training_edges
            graph = saved.clip_times(dataset.graph) if saved else dataset.graph
            history = original = LinkHistory.from_graph(graph, vocabulary, context.device)
            if saved and (extended := saved.add_to(graph, original)) is not graph:
                graph = extended
                history = LinkHistory.from_graph(extended, vocabulary, context.device)
                context.log(_describe_added_edges(original, history))
            ensemble = _adapt_ensemble(self._ensemble, history, is_format_1=saved is None)
            known_count = np.count_nonzero(history.vocabulary_indices[:-1] >= 0)
            if 0 < 2 * known_count < vocabulary.num_nodes:
                context.log(
                    f"These tables hold {known_count:,} of the {vocabulary.num_nodes - 1:,} "
                    "training nodes, and no other can be recommended. Pass the training edges too."
                )
            yield _LinkInputs(graph, history, original, ensemble, context)


def _adapt_ensemble(ensemble: Ensemble, history: LinkHistory, is_format_1: bool) -> Ensemble:
    """Replace the embedding tables by an inductive network if `history` has no training node.

    If `is_format_1`, the padding node counts as a training node, as it did in that file format.
    """
    indices = history.vocabulary_indices  # The last is the padding node, which always matches.
    indices = indices if is_format_1 else indices[:-1]
    inductive = [m for m in ensemble if m.is_network and not m.model.is_embedding_table]
    if not (history.graph.nodes.features.width and inductive):
        check_known_nodes(indices)
    if (indices >= 0).any() or inductive[0].weight:
        return ensemble
    substitute = replace(inductive[0], weight=sum(m.weight for m in ensemble if m.is_network))
    return Ensemble([substitute, *(member for member in ensemble if not member.is_network)])


def _describe_added_edges(original: LinkHistory, extended: LinkHistory) -> str:
    rows = format_count(len(extended.all_rows) - len(original.all_rows), "training row")
    node_count = extended.space.num_nodes - original.space.num_nodes
    message = f"The edges lack most training links. Added {rows}."
    if extended.graph.nodes.features.width and node_count:
        nodes = format_count(node_count, "added node")
        message += f" No features for {nodes}: pass the full node tables."
    return message


def _explain_link(inputs: _LinkInputs, link: np.ndarray) -> Explanation:
    """Explain the score of `link`, a triple of shape [3, 1]."""
    history, graph = inputs.history, inputs.graph.to_homogeneous(padding=1)
    batch = OcclusionBatch(graph, link[::2, 0])
    ids, schema = graph.nodes.ids.to_series(), history.schema
    copies = batch.create_graph()
    space = replace(history.space, num_nodes=len(copies.nodes))
    occluded = LinkHistory(copies, space, history.vocabulary, history.device)
    heads, tails = batch.get_seed_indices(0), batch.get_seed_indices(1)
    links = np.stack([heads, link[1].repeat(batch.num_copies), tails])
    outputs = create_scorer(inputs.ensemble, occluded).score_links(links).numpy()
    if space.is_bipartite:
        prefixes = pl.Series([f"{schema.source}=", f"{schema.target}="])
        ids = prefixes.gather(graph.nodes.attributes["node_type"]) + ids
    head, tail = ids.gather(link[::2, 0])
    relation = f" by {quote_value(schema.relations[link[1, 0]])}" if schema.relations else ""
    score = float(create_scorer(inputs.ensemble, history).score_links(link))
    subject = f"The link from {quote_value(head)} to {quote_value(tail)}{relation}"
    prediction = ExplainedPrediction({"score": score}, "the score")
    occlusions = batch.describe_occlusions(ids)
    return Explanation.from_occlusions(subject, prediction, occlusions, outputs, (head, tail))
