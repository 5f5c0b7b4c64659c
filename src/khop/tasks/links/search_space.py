"""The configs that are tried for links, chosen from statistics of the data, and their cost."""

import numpy as np

from khop.errors import OptionError
from khop.model_selection import cost_model
from khop.model_selection.sampling import describe_memory_shortage
from khop.models.config import ModelConfig, resolve_architecture, resolve_fanout
from khop.models.links.history import LinkHistory
from khop.models.links.network import EMBEDDING_TABLE_MODELS
from khop.options.links import LinkModelOptions, LinkOptions
from khop.options.values import format_flag
from khop.training.context import Context

BLOCK_OPTIONS = {"hidden", "heads", "residual", "feed_forward", "dropout"}
GNN_OPTIONS = BLOCK_OPTIONS | {"structure", "smoothing", "fanout"}
DEFAULT_EPOCH_STEPS, MIN_BATCH_SIZE, MAX_BATCH_SIZE, SAMPLED_BATCH_SIZE = 24, 2048, 65_536, 512
LOW_DEGREE = 12  # Below this mean degree, embeddings need more propagation.
MAX_LINKS_FOR_LOOKUP_TRIAL = 300_000  # With more links, only LightGCN is trained, to save time.


def list_configs(history: LinkHistory, options: LinkOptions, context: Context) -> list[ModelConfig]:
    """Return the fully resolved configs, in order of priority."""
    overrides = ModelConfig.from_options(options, LinkModelOptions)
    if options.model in EMBEDDING_TABLE_MODELS and (unused := GNN_OPTIONS.intersection(overrides)):
        flag = format_flag(min(unused))
        raise OptionError(f"{flag} does not apply to --model {options.model}. Omit it.")
    configs = _list_auto_configs(history) if options.model == "auto" else [ModelConfig()]
    configs = [config | overrides for config in configs]
    gnns, note = [config for config in configs if config.model not in EMBEDDING_TABLE_MODELS], None
    if gnns and history.graph.nodes.features.width:
        note = describe_memory_shortage(history.graph, options, 128, context)
        context.log(*filter(None, [note]))
    if note or options.fanout:
        history.sampled_loader.check_has_features("omit --fanout")
        configs = list(map(resolve_fanout, gnns))
    return [_resolve_config(config, history) for config in configs]


def _list_auto_configs(history: LinkHistory) -> list[ModelConfig]:
    embedding_configs = [ModelConfig(model="lightgcn"), ModelConfig(model="lookup")]
    if history.schema.relations and not history.space.is_bipartite:
        embedding_configs = embedding_configs[1:]
    elif history.times is not None or history.links.shape[1] >= MAX_LINKS_FOR_LOOKUP_TRIAL:
        embedding_configs = embedding_configs[:1]
    has_edge_features = history.graph.edges.rows.features is not None
    if not (history.graph.nodes.features.width or has_edge_features):
        return embedding_configs
    if history.full_batch_loader.is_high_dimensional and not has_edge_features:
        return [ModelConfig(model="gcn", depth=1), *embedding_configs]  # One layer suffices.
    return [ModelConfig(model="gcn", hidden=128), *embedding_configs]


def _resolve_config(config: ModelConfig, history: LinkHistory) -> ModelConfig:
    space, has_relations = history.space, bool(history.schema.relations)
    has_times = history.times is not None
    decoder = "distmult" if has_relations else "dot"
    degree = 2 * history.links.shape[1] / np.count_nonzero(history.degree)
    batch_size = 1 << (history.supervision_edges.shape[1] // DEFAULT_EPOCH_STEPS).bit_length()
    defaults = ModelConfig(
        model=config.model,
        decoder="complex" if space.is_ordered and not space.is_bipartite else decoder,
        dim=32 if has_times else 128,  # Recent popularity already explains most links.
        temperature=1.0 if has_times else 0.2 if degree < LOW_DEGREE else 0.1,
        penalty=0.0,
        negatives=256 if has_times else 1024,
        batch_size=min(max(batch_size, MIN_BATCH_SIZE), MAX_BATCH_SIZE),
        weight_decay=0.0,
        lr=0.02,
    )
    if config.model == "lookup":
        # Scaling by 1 / degree makes each node's total penalty independent of the link count.
        penalty, dim = float(f"{0.4 / degree:.0e}"), 256 if has_relations else defaults.dim
        defaults |= ModelConfig(temperature=0.0, penalty=penalty, lr=0.05, depth=0, dim=dim)
    elif config.model == "lightgcn":
        defaults |= ModelConfig(depth=4 if degree < LOW_DEGREE else 3)
    else:
        is_high_dimensional = history.full_batch_loader.is_high_dimensional
        defaults |= ModelConfig(
            dropout=0.8 if is_high_dimensional else 0.2,
            lr=0.005,
            dim=256 if is_high_dimensional and not has_times else defaults.dim,
            batch_size=SAMPLED_BATCH_SIZE if config.fanout else defaults.batch_size,
        )
        config = resolve_architecture(config, has_relations)
    is_table = config.model in EMBEDDING_TABLE_MODELS
    config = defaults | (config.drop(*GNN_OPTIONS) if is_table else config)
    if config.decoder == "complex" and config.dim % 2:
        raise OptionError(f"The complex decoder needs an even --dim, not {config.dim}.")
    return config


def count_epoch_steps(config: ModelConfig, history: LinkHistory) -> int:
    return -(-history.supervision_edges.shape[1] // config.batch_size)


def estimate_epoch_cost(config: ModelConfig, history: LinkHistory) -> float:
    dim, space = config.dim, history.space
    if config.model in EMBEDDING_TABLE_MODELS:
        messages = config.depth * history.undirected.num_edges * cost_model.MESSAGE_COST
        parameters = space.num_nodes * cost_model.PARAMETER_COST / 2
        step_cost = cost_model.LAYER_OVERHEAD + dim * (parameters + messages)
    elif config.fanout:
        seeds = ModelConfig(batch_size=2 * config.batch_size + config.negatives)
        step_cost = cost_model.estimate_mini_batch_cost(config | seeds, history.sampled_loader, dim)
    else:
        step_cost = cost_model.estimate_full_batch_cost(config, history.full_batch_loader, dim)
    link_cost = min(config.negatives, len(space.targets)) * (1 + dim * cost_model.MATMUL_COST / 2)
    link_cost += 4 * dim * cost_model.ELEMENTWISE_COST
    link_count = history.supervision_edges.shape[1]
    return count_epoch_steps(config, history) * step_cost + link_count * link_cost
