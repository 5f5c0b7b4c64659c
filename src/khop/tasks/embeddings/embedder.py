"""The estimator behind `khop embed`."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
import torch
from torch.nn.functional import normalize

from khop.data.dataset import Dataset
from khop.data.graph_data import GraphData
from khop.data.inspection import describe_dataset
from khop.data.loading import fit_node_dataset, get_empty_tables
from khop.errors import DivergenceError, OptionError
from khop.io.paged_table import PagedTable
from khop.model_selection.sampling import MiniBatchSchedule
from khop.models.config import ModelConfig
from khop.models.deepwalk import fit_deepwalk
from khop.models.loaders import NodeLoader, SampledLoader, list_directions
from khop.models.node_network import NodeNetwork
from khop.models.node_vocabulary import NodeVocabulary, check_known_nodes, look_up_embeddings
from khop.models.trained_network import TrainedNetwork
from khop.options.embeddings import EmbedOptions
from khop.report import Section, TableSection
from khop.report.diagnostics import MAX_POINTS, plot_embeddings
from khop.report.report_data import ReportData
from khop.tables import Data
from khop.tables.roles import Roles
from khop.tasks.embeddings.configs import get_deepwalk_config, get_gnn_config
from khop.tasks.embeddings.objectives import FullBatchWalkObjective, SampledWalkObjective
from khop.tasks.embeddings.vectors import nearest, to_embedding_pages
from khop.tasks.estimator import Estimator, FitResult
from khop.tasks.node_level import create_loader, describe_and_select_sampling, select_nodes
from khop.training import Trainer
from khop.training.context import Context
from khop.training.progress import track_progress
from khop.utils.fork_guard import fork_safe
from khop.utils.state import Serializable

MAX_REPORT_CANDIDATES, NUM_REPORT_EXAMPLES = 100_000, 8


@dataclass(frozen=True)
class EmbeddingModel(Serializable):
    network: Annotated[TrainedNetwork, "network"]
    """The encoder. For DeepWalk and node2vec, `weights` has only the key "table"."""
    dim: Annotated[int, "dim"]
    vocabulary: Annotated[NodeVocabulary | None, "vocabulary"] = None

    @property
    def is_table(self) -> bool:
        return "table" in self.network.weights

    @property
    def can_sample(self) -> bool:
        is_featureless = self.vocabulary is not None
        return not self.is_table and SampledLoader.supports(self.network.config, is_featureless)

    def embed(self, graph: GraphData, only: Any, device: torch.device) -> PagedTable:
        (ids, nodes), config = select_nodes(graph, only), self.network.config
        if self.vocabulary and self.is_table:
            indices = check_known_nodes(self.vocabulary.get_indices(graph))
            table = self.network.weights["table"]
            vectors = look_up_embeddings(table, indices, list_directions(graph))
            return to_embedding_pages(ids, vectors if nodes is None else vectors[nodes])
        use_sampling = bool(config.fanout) or (self.can_sample and only is not None)
        loader = create_loader(graph, device, self.vocabulary, use_sampling)
        shape = loader.get_input_shape(config)
        module = self.network.get_module(NodeNetwork, device, shape, self.dim)
        return to_embedding_pages(ids, loader.predict(module, nodes).cpu(), normalize)


@dataclass(kw_only=True, repr=False, eq=False)
class Embedder(Estimator, EmbedOptions):
    """Learns a vector for every node, without labels.

    Keyword arguments are the options of `khop embed`. After `fit`, `embeddings_` holds the vectors,
    and `notes_` the notes about the tables.
    """

    NAME, COMMAND, MODEL_TYPE = "embeddings", "embed", EmbeddingModel
    quiet: bool = True

    @cached_property
    def embeddings_(self) -> pl.DataFrame:
        return self._collect_table("embeddings.parquet")

    def _fit(self, data: Data, options: Self, context: Context) -> FitResult:
        dataset, method, is_sampled = _prepare_dataset(data, options, context)
        graph, dim, vocabulary = dataset.graph, options.dim, None
        if not (is_sampled or graph.nodes.features.width):
            vocabulary = NodeVocabulary.from_graph(graph)
        if method == "gnn":
            loader = create_loader(graph, context.device, vocabulary, is_sampled)
            network = _fit_gnn(loader, is_sampled, options, context)
        else:
            network = _fit_embedding_table(graph, method, options, context)
        model = EmbeddingModel(network, dim, vocabulary)
        pages = model.embed(graph, None, context.device)
        table = pages if is_sampled else pages.collect()
        arguments = (ModelConfig(dim=dim) | network.config).to_command_line()
        command_line = f"--method {method} {arguments}"
        sections = _create_report_sections(PagedTable.from_frame(table))
        return FitResult(
            dataset=dataset,
            model=model,
            metrics={"model": method, "nodes": len(graph.nodes), "options": command_line},
            report=ReportData(context.report_lines, [], sections),
            tables={"embeddings.parquet": table},
        )

    @fork_safe
    def embed(self, data: Data, only: Any = None, *, paged: bool = False) -> Any:
        """Return a row for each node: those of the node table, then those only in the edges.

        `only` and `paged` are as for `NodePredictor.predict`.
        """
        self._check_is_fitted()
        can_sample = self._model.can_sample
        with self._open_dataset(data, allow_memory_map=can_sample) as (dataset, context):
            pages = self._model.embed(dataset.graph, only, context.device)
            return pages if paged else pages.collect()

    predict = transform = embed

    def summary(self) -> str:
        self._check_is_fitted()
        return f"Embedded {self.metrics_['nodes']:,} nodes with {self.metrics_['options']}"


def _prepare_dataset(data: Data, options: Embedder, context: Context) -> tuple[Dataset, str, bool]:
    """Return the dataset, the method, and whether to train on sampled neighbourhoods."""
    empty_tables, method, is_sampled = get_empty_tables(data), options.method, False
    roles = Roles.infer_roles(empty_tables, options)
    if method == "gnn" or (not method and (roles.features or roles.edge_features)):
        dataset = fit_node_dataset(data, options, context.log)
        method = "gnn" if method or dataset.schema.has_features else None  # Constants are dropped.
    if method == "gnn":
        is_sampled = describe_and_select_sampling(dataset, options, options.dim, context)
    else:
        dataset = fit_node_dataset(data, options, context.log, use_features=False)
        context.log_to_report(*describe_dataset(dataset))
    if not is_sampled and dataset.graph.edges.num_edges == dataset.graph.edges.num_self_loops:
        raise empty_tables.edges.make_error("no edge joins two nodes, so there is nothing to fit.")
    return dataset, method or "deepwalk", is_sampled


def _fit_gnn(
    loader: NodeLoader, is_sampled: bool, options: Embedder, context: Context
) -> TrainedNetwork:
    config, group = get_gnn_config(loader, options, is_sampled), context.process_group
    arguments, dim = config.trainer_options, options.dim
    factory: Any = partial(FullBatchWalkObjective, config, loader, dim)
    if is_sampled:
        schedule = MiniBatchSchedule(config, np.arange(loader.num_nodes), options.seed)
        factory = partial(SampledWalkObjective, config, loader, dim, schedule, group)
        arguments |= schedule.trainer_options
    trainer = Trainer(factory, **arguments, tolerance=1, seed=options.seed, context=context)
    with track_progress(context.logger, arguments["epochs"], group.size == 1) as advance:
        trainer.train(arguments["epochs"], lambda: advance(1))
    if trainer.diverged:
        raise DivergenceError
    return TrainedNetwork(config, trainer.best_weights())


def _fit_embedding_table(
    graph: GraphData, method: str, options: Embedder, context: Context
) -> TrainedNetwork:
    if context.process_group.size > 1:
        raise OptionError(f"{method} runs as one process. Omit torchrun, or use --method gnn.")
    config = get_deepwalk_config(method, options)
    with track_progress(context.logger, config.walks * len(graph.nodes), True) as advance:
        table = fit_deepwalk(graph.edges.graph, config, options.dim, options.seed, advance)
    return TrainedNetwork(config, {"table": table})


def _create_report_sections(pages: PagedTable) -> list[Section]:
    candidates = pages.get_page(slice(0, MAX_REPORT_CANDIDATES))
    sample = candidates.sample(min(MAX_POINTS, len(candidates)), seed=0)
    neighbours = nearest(candidates, sample[:NUM_REPORT_EXAMPLES, 0].to_list(), 5)
    rows = neighbours.group_by("node", maintain_order=True).agg(pl.col("neighbour").str.join(", "))
    scope = f", among the first {len(candidates):,} nodes" * (len(pages) > len(candidates))
    header = ["Node", "Most similar"]
    return [
        plot_embeddings(torch.tensor(sample["embedding"].to_numpy()), None, "nodes"),
        TableSection("Nearest neighbours", f"By cosine similarity{scope}.", header, rows.rows()),
    ]
