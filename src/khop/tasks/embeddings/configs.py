"""The default config of each embedding method, with the user's overrides."""

from khop.errors import OptionError
from khop.model_selection.cost_model import estimate_full_batch_cost
from khop.model_selection.sampling import resolve_steps
from khop.model_selection.successive_halving import compute_budget
from khop.models.config import ModelConfig, resolve_architecture, resolve_fanout
from khop.models.loaders import NodeLoader
from khop.options.embeddings import EmbedOptions, WalkOptions
from khop.options.training import NetworkOptions, SamplingOptions
from khop.options.values import format_flag

MAX_EPOCHS = {"quick": 50, "standard": 150, "thorough": 500}
SAMPLED_STEPS = {"quick": 100, "standard": 400, "thorough": 2000}
_DEEPWALK = ModelConfig(walks=10, length=80, window=10, negatives=5, p=1.0, q=1.0, lr=0.025)
_GNN = ModelConfig(dropout=0.2, weight_decay=0.0, lr=0.002, window=5, negatives=1, p=1.0, q=1.0)
_TWO_LAYER_GCN = ModelConfig(model="gcn", hidden=256)
_LINEAR_GCN = ModelConfig(model="gcn", depth=1, smoothing=4)  # For high-dimensional features.


def get_deepwalk_config(method: str, options: EmbedOptions) -> ModelConfig:
    overrides = ModelConfig.from_options(options, NetworkOptions, SamplingOptions, WalkOptions)
    features = {name for name in ("features", "edge_features") if getattr(options, name)}
    _reject_options({*overrides} - {*_DEEPWALK} | features, method, "gnn")
    return _DEEPWALK | ModelConfig(q=0.5 if method == "node2vec" else 1.0) | overrides


def get_gnn_config(loader: NodeLoader, options: EmbedOptions, is_sampled: bool) -> ModelConfig:
    overrides = ModelConfig.from_options(options, NetworkOptions, SamplingOptions, WalkOptions)
    _reject_options({*overrides} & {"walks", "length"}, "gnn", "deepwalk")
    config, has_relations = _GNN, bool(loader.graph.edges.schema.relations)
    if loader.is_high_dimensional:
        config |= ModelConfig(dropout=0.7)
    if options.model == "auto":
        has_hidden_layer = is_sampled or {*overrides} & {"hidden", "residual", "feed_forward"}
        is_linear = loader.is_high_dimensional and not has_hidden_layer
        config |= _LINEAR_GCN if is_linear else _TWO_LAYER_GCN
    config |= overrides
    if is_sampled:
        loader.check_has_features("use --method deepwalk")
        if (config.p, config.q) != (1, 1):
            raise OptionError("--p and --q require full-batch training. Omit them.")
        config = resolve_architecture(resolve_fanout(config), has_relations)
        config = resolve_steps(config, loader.num_nodes)
        return config | ModelConfig(steps=config.steps or SAMPLED_STEPS[options.effort])
    config = resolve_architecture(config, has_relations)
    cost = estimate_full_batch_cost(config, loader, options.dim)
    budget = compute_budget([cost], options.effort)[0]
    epochs = min(MAX_EPOCHS[options.effort], round(budget / cost))
    return config | ModelConfig(epochs=epochs) | overrides


def _reject_options(names: set[str], method: str, alternative: str) -> None:
    if names:
        raise OptionError(
            f"{format_flag(min(names))} does not apply to the method {method}. "
            f"Omit it, or add --method {alternative}."
        )
