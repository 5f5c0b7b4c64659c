"""A network's config and weights, from which its module is built once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from khop.errors import DataError
from khop.models.config import ModelConfig
from khop.training.devices import fork_cpu_rng
from khop.utils.state import Serializable

Module = TypeVar("Module", bound=torch.nn.Module)


@dataclass(frozen=True, eq=False)
class TrainedNetwork(Serializable):
    KIND: ClassVar[str] = "network"

    config: Annotated[ModelConfig, "config"]
    weights: Annotated[dict[str, Tensor], "weights"]

    def get_module(
        self, create_module: Callable[..., Module], device: torch.device, *arguments: Hashable
    ) -> Module:
        """Return the cached `create_module(config, *arguments)` with `weights`, in eval mode."""
        if (key := (device, *arguments)) not in self._modules:
            with fork_cpu_rng():
                module = create_module(self.config, *arguments).eval()
            try:
                module.load_state_dict(self.weights)
            except RuntimeError as error:
                raise DataError("The model's weights do not match its config. Refit it.") from error
            self.weights.update(module.state_dict())  # Keeps one copy in host memory.
            self._modules[key] = module.to(device)
        return self._modules[key]

    @cached_property
    def _modules(self) -> dict[Hashable, Any]:
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.config, self.weights)
