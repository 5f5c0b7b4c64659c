"""The configs that are trained for graph labels, chosen from the type and number of the graphs."""

import math

import numpy as np

from khop.errors import OptionError
from khop.models.config import ModelConfig, resolve_architecture
from khop.models.graphs.loader import GraphLoader
from khop.options.graphs import GraphModelOptions, GraphOptions
from khop.options.values import format_flag

ATTENTION_MODELS = ("gct", "transformer")
EPOCHS = {"quick": 12, "standard": 36, "thorough": 100}
MIN_EPOCH_STEPS, MAX_EPOCH_STEPS = 30, 500  # Outside this range, the epoch count is rescaled.
NUM_NETWORKS = {"quick": 1, "standard": 2, "thorough": 4}
MAX_BATCH_COST = 20_000  # The maximum number of nodes plus edges in a batch of the default size.

_MOLECULE_CONFIGS = [
    ModelConfig(model="gin"),
    ModelConfig(model="gin", depth=2, hidden=96),
    ModelConfig(model="gin", depth=4, hidden=192),
    ModelConfig(model="gatv2"),
]
_GRAPH_CONFIGS = [
    ModelConfig(model="gin"),
    ModelConfig(model="sage", depth=2),
    ModelConfig(model="gcn", depth=4),
    ModelConfig(model="gatv2"),
]
_RECORD_CONFIGS = [
    ModelConfig(model="gct"),
    ModelConfig(model="transformer"),
    ModelConfig(model="gct", depth=2, hidden=128),
    ModelConfig(model="transformer", depth=2, hidden=128),
]


def list_configs(
    loader: GraphLoader, train_rows: np.ndarray, is_regression: bool, options: GraphOptions
) -> list[ModelConfig]:
    """Return the config of the requested model, or those of the ensemble of `auto`."""
    _check_options(loader, options)
    configs = [overrides := ModelConfig.from_options(options, GraphModelOptions)]
    if options.model == "auto":
        configs = _list_auto_configs(loader)[: NUM_NETWORKS[options.effort]]
        configs = [config | overrides for config in configs]
    max_batch_size = MAX_BATCH_COST / max(loader.costs[train_rows].mean(), 1)
    target_size = min(np.clip(len(train_rows) / 48, 32, 128), max_batch_size)
    batch_size = 2 ** int(math.log2(max(target_size, 1)))
    steps = math.ceil(len(train_rows) / (options.batch_size or batch_size))
    epoch_factor = min(max(MIN_EPOCH_STEPS / steps, 1), 3, MAX_EPOCH_STEPS / steps)
    training = ModelConfig(
        dropout=0.0 if is_regression else 0.1,  # Dropout biases a regression output.
        weight_decay=0.0,
        lr=0.0015,
        batch_size=batch_size,
        epochs=math.ceil(EPOCHS[options.effort] * epoch_factor),
    )
    return [_resolve_config(config, training, loader) for config in configs]


def _list_auto_configs(loader: GraphLoader) -> list[ModelConfig]:
    if loader.schema.are_records:
        return [config for config in _RECORD_CONFIGS if loader.prior or config.model != "gct"]
    if loader.schema.smiles:
        return _MOLECULE_CONFIGS
    has_relations = bool(loader.graph.edges.schema.relation)
    return [ModelConfig(model="relational")] * has_relations + _GRAPH_CONFIGS


def _resolve_config(config: ModelConfig, training: ModelConfig, loader: GraphLoader) -> ModelConfig:
    model, hidden = config.model, 128 if loader.schema.smiles else 64
    architecture = ModelConfig(
        model=model,
        hidden=hidden + -hidden % config.heads,
        depth=3,
        residual=config.depth != 1,
        feed_forward=False,
        structure=loader.schema.has_edge_table and not config.is_mlp,
    )
    architecture |= config.drop(*training, "prior_weight")
    if model == "gct":  # It has the shape of a Transformer, with one head as in its paper.
        architecture |= ModelConfig(model="transformer", heads=config.heads)
        training = ModelConfig(prior_weight=5.0) | training
    architecture = resolve_architecture(architecture, bool(loader.graph.edges.schema.relations))
    architecture = architecture.drop("smoothing") | ModelConfig(model=model)
    if loader.schema.are_records and model in ATTENTION_MODELS:
        architecture = architecture.drop("residual", "feed_forward", "structure")
        training |= ModelConfig(lr=0.0007)
    return architecture | training | config.drop(*{*config} - {*training})


def _check_options(loader: GraphLoader, options: GraphOptions) -> None:
    model, are_records = options.model, loader.schema.are_records
    if are_records and model not in ("auto", "mlp", *ATTENTION_MODELS):
        raise OptionError(
            f"--model {model} passes messages along edges. Give --edges, or choose transformer, "
            "gct or mlp."
        )
    if model == "gct" and not are_records:
        raise OptionError("--model gct is for records: --nodes with no --edges. Choose another.")
    for name in "attend", "prior_weight":
        if getattr(options, name) and not (are_records and model in ("auto", "gct")):
            raise OptionError(f"{format_flag(name)} is for --model gct, on records. Omit it.")
    if (model == "gct" or options.attend) and not loader.prior:
        raise OptionError("GCT needs the co-occurrence of codes. Name their column with --code.")
    for name in ("structure", "residual", "feed_forward") if are_records else ():
        if getattr(options, name) is not None and (model != "mlp" or name == "structure"):
            flag = format_flag(name)
            raise OptionError(f"{flag} does not apply to records with no edges. Omit it.")
