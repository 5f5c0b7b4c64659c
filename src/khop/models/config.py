"""The hyperparameters of one model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, dataclass_transform

from khop import nn
from khop.errors import OptionError
from khop.nn.registry import LayerSpec
from khop.options.values import format_flag, get_overrides
from khop.utils.state import State

DEFAULT_FANOUTS = {1: [25], 2: [15, 10], 3: [10, 5, 5]}


@dataclass_transform(kw_only_default=True)
class _PartialRecord:
    """A record that stores only the fields that were set. The others read as their defaults."""

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - type(self).__annotations__.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        vars(self).update(values)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the names of the fields that are set."""
        return iter(vars(self))

    def __or__(self, other: Self) -> Self:
        return type(self)(**vars(self) | vars(other))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def drop(self, *names: str) -> Self:
        return type(self)(**{name: getattr(self, name) for name in self if name not in names})


class ModelConfig(_PartialRecord):
    """Each field is the command-line option of that name, which is also its key in a model file.

    `defaults | overrides` merges two configs.
    """

    model: str = "auto"
    hidden: int = 64
    depth: int = 2
    heads: int = 1
    residual: bool = False
    feed_forward: bool = False
    structure: bool = False
    smoothing: int = 0
    label_inputs: bool = False
    consistency: float = 0.0
    prior_weight: float = 0.0
    aggregates: bool = True
    # Training.
    dropout: float = 0.0
    weight_decay: float = 0.0
    lr: float = 0.01
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 0
    fanout: Sequence[int] = ()
    # Link models.
    decoder: str = "dot"
    dim: int = 128
    temperature: float = 0.0
    penalty: float = 0.0
    negatives: int = 1
    # Random walks.
    walks: int = 10
    length: int = 80
    window: int = 10
    p: float = 1.0
    q: float = 1.0

    @classmethod
    def from_options(cls, options: object, *groups: type) -> Self:
        """Create a config from the `options` in `groups` that the user has set."""
        return cls(**get_overrides(options, *groups))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)

    def to_state(self) -> State:
        return {name: getattr(self, name) for name in self}

    def to_command_line(self) -> str:
        def format_option(name: str, value: Any) -> str:
            if isinstance(value, list):  # With `=`, because a value may start with a minus sign.
                return f"{format_flag(name)}={','.join(map(str, value))}"
            if isinstance(value, bool):
                return format_flag(name if value else f"no_{name}")
            return f"{format_flag(name)} {value}"

        return " ".join(format_option(name, getattr(self, name)) for name in self)

    @property
    def trainer_options(self) -> dict[str, Any]:
        return {"lr": self.lr, "weight_decay": self.weight_decay, "epochs": self.epochs}

    @property
    def is_mlp(self) -> bool:
        return self.model == "mlp"

    @property
    def layer_spec(self) -> LayerSpec:
        """The spec of `model`. An MLP is implemented as a GCN on a graph without edges."""
        return replace(nn.LAYERS["gcn"], edge_cost=0) if self.is_mlp else nn.LAYERS[self.model]


def resolve_architecture(config: ModelConfig, has_relations: bool) -> ModelConfig:
    """Set the unset architecture fields to the published form of `config.model`."""
    model, spec = config.model, config.layer_spec
    residual = (spec.is_residual and config.depth != 1) or config.feed_forward
    residual = config.residual if "residual" in config else residual
    hidden = config.hidden if "hidden" in config else 64 + -64 % config.heads
    defaults = ModelConfig(
        model=model,
        hidden=hidden,
        depth=2,
        heads=next(count for count in (4 if residual else 8, 4, 2, 1) if hidden % count == 0),
        residual=residual,
        feed_forward=residual and model == "transformer",
        structure=False,
        smoothing=0,
    )
    config = defaults | config | (ModelConfig() if spec.has_heads else ModelConfig(heads=1))
    if hidden % config.heads:
        raise OptionError(f"--hidden {hidden} must be a multiple of --heads {config.heads}.")
    if config.feed_forward and not residual:
        raise OptionError("--feed-forward is part of a residual block. Omit --no-residual.")
    if residual and config.depth < 2:
        raise OptionError("Residual blocks need --depth 2 or more. Raise it, or add --no-residual.")
    if model == "relational" and not has_relations:
        raise OptionError("--model relational needs --relation, the column of edge types.")
    return config


def resolve_fanout(config: ModelConfig) -> ModelConfig:
    """Set a matching depth and fanout, and reject options that need full-batch training."""
    for name in "smoothing", "consistency":
        if getattr(config, name):
            raise OptionError(f"{format_flag(name)} requires full-batch training. Omit it.")
    if not config.layer_spec.is_local:
        raise OptionError(f"--model {config.model} requires full-batch training. Try gin.")
    depth = config.depth if "depth" in config or len(config.fanout) < 2 else len(config.fanout)
    fanout = list(config.fanout) or DEFAULT_FANOUTS.get(depth, [5, 3, 3, *[2] * depth][:depth])
    if len(fanout) not in (1, depth):
        raise OptionError(f"--depth {depth} requires a --fanout of length 1 or {depth}.")
    return config | ModelConfig(depth=depth, fanout=fanout * (depth // len(fanout)))
