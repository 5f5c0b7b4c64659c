"""The networks that are trained for rows, sized to a budget of work by sampling one batch."""

from typing import Any

import numpy as np

from khop.errors import OptionError
from khop.model_selection.sampling import MiniBatchSchedule, resolve_steps
from khop.models.config import ModelConfig
from khop.models.rows.inputs import RowInputs
from khop.models.rows.loader import RowLoader
from khop.options.rows import RowModelOptions, RowOptions
from khop.options.values import check_choice, format_flag

COMMON_DEFAULTS = ModelConfig(hidden=32, dropout=0.25, weight_decay=1e-4, lr=0.01, aggregates=True)
DEFAULTS = {
    "sage": ModelConfig(fanout=[12, 4]),
    "transformer": ModelConfig(fanout=[12, 4], heads=2),
    "appnp": ModelConfig(
        fanout=[32, 128], aggregates=False, dropout=0.5, weight_decay=5e-4, lr=0.02
    ),
    "mlp": ModelConfig(dropout=0.3),
}
UNUSED_OPTIONS = {
    "sage": ["heads"],
    "appnp": ["heads"],
    "mlp": ["heads", "depth", "fanout"],
    "boosting": [
        "heads",
        "depth",
        "fanout",
        "hidden",
        "aggregates",
        "dropout",
        "weight_decay",
        "lr",
    ],
}
# Attention over the latest rows alone makes other errors than the models on the aggregates.
SEQUENCE_CONFIG = ModelConfig(model="transformer", fanout=[24], aggregates=False, dropout=0.1)
BATCH_SIZES, MIN_BATCH_COUNT, MAX_BATCH_EDGES = (256, 512, 1024), 6, 12_000
NUM_PASSES, MIN_STEPS, MAX_STEPS = 20, 96, 224
# The budget, and the overhead of each edge type in a step, in the time that one edge takes.
MAX_TRAINING_COST, EDGE_TYPE_COST = 2_500_000, 1_000
REFERENCE_ROW_COUNT = 50_000  # Above it, the budget grows with the square root of the rows.
EFFORT_FACTORS = {"quick": 0.4, "standard": 1.0, "thorough": 4.0}


def check_model_options(options: RowOptions) -> None:
    """Raise OptionError for an option that `options.model` would ignore."""
    check_choice("model", options.model, ["auto", *DEFAULTS, "boosting"])
    overrides = ModelConfig.from_options(options, RowModelOptions).drop("model")
    unused = set(overrides).intersection(UNUSED_OPTIONS.get(options.model, ()))
    if unused:
        flag = format_flag(min(unused))
        raise OptionError(f"{flag} does not apply to --model {options.model}. Omit it.")


def list_configs(
    inputs: RowInputs, train_rows: np.ndarray, options: RowOptions
) -> list[ModelConfig]:
    """Return the config of the requested network, or those of the ensemble of `auto`."""
    check_model_options(options)
    overrides = ModelConfig.from_options(options, RowModelOptions).drop("model")
    configs = [ModelConfig(model=options.model)] * (options.model in DEFAULTS)
    if options.model == "auto":
        has_one_cutoff = len(np.unique(inputs.time[train_rows])) == 1
        third = ModelConfig(model="appnp") if has_one_cutoff else SEQUENCE_CONFIG
        configs = [ModelConfig(model="sage"), ModelConfig(model="mlp"), third]
    factor = EFFORT_FACTORS[options.effort]
    return [
        _resolve_steps(_resolve_architecture(config, overrides), inputs, train_rows, factor)
        for config in configs
    ]


def _resolve_architecture(config: ModelConfig, overrides: ModelConfig) -> ModelConfig:
    config = ModelConfig(model=config.model) | COMMON_DEFAULTS | DEFAULTS[config.model] | config
    if config.is_mlp:
        return config | overrides.drop("depth", "fanout", "heads")
    fanout = list(overrides.fanout or config.fanout)
    has_depth = len(overrides.fanout) != 1
    depth = overrides.depth if "depth" in overrides else len(fanout if has_depth else config.fanout)
    if len(overrides.fanout) not in (0, 1, depth):
        lengths = " or ".join(map(str, sorted({1, depth})))
        raise OptionError(f"--depth {depth} requires a --fanout of length {lengths}.")
    fanout = fanout * depth if not has_depth else [*fanout, 4, 4, 4][:depth]
    config |= overrides | ModelConfig(depth=depth, fanout=fanout)
    if config.model != "transformer":
        return config.drop("heads")
    if "heads" not in overrides and config.hidden % config.heads:
        return config | ModelConfig(heads=1)
    if config.hidden % config.heads:
        raise OptionError(f"--hidden {config.hidden} must be a multiple of --heads {config.heads}.")
    return config


def _resolve_steps(
    config: ModelConfig, inputs: RowInputs, train_rows: np.ndarray, factor: float
) -> ModelConfig:
    """Set the largest cheap batch size, and as many of NUM_PASSES as the budget allows."""
    row_count, rows = len(train_rows), train_rows[:: -(-len(train_rows) // BATCH_SIZES[0])]
    edges = RowLoader(inputs, config).sample(rows).edges.values()
    edges_per_row = sum(len(step.indices) for step in edges) / len(rows)
    limit = min(row_count / MIN_BATCH_COUNT, MAX_BATCH_EDGES / max(edges_per_row, 1))
    batch_size = config.batch_size or max(s for s in BATCH_SIZES if s <= max(limit, BATCH_SIZES[0]))
    config |= ModelConfig(batch_size=batch_size)
    if not (config.epochs or config.steps):
        cost = min(batch_size, row_count) * edges_per_row + EDGE_TYPE_COST * (len(edges) + 2)
        steps = min(NUM_PASSES * row_count / batch_size, MAX_TRAINING_COST / cost)
        factor *= max(1, row_count / REFERENCE_ROW_COUNT) ** 0.5
        config |= ModelConfig(steps=round(factor * np.clip(steps, MIN_STEPS, MAX_STEPS)))
    return resolve_steps(config, row_count)


def get_trainer_options(config: ModelConfig, train_rows: np.ndarray) -> dict[str, Any]:
    """Return the `Trainer`'s options for `RowObjective`, whose epochs are rounds of steps."""
    return MiniBatchSchedule(config, train_rows, 0).trainer_options


def estimate_epoch_cost(config: ModelConfig, inputs: RowInputs, train_rows: np.ndarray) -> float:
    return MiniBatchSchedule(config, train_rows, 0).steps_per_round
