"""Device transfers and free memory queries."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.utils.resources import get_memory_limit

CPU = torch.device("cpu")


def to_device(values: Any, device: torch.device) -> Any:
    """Copy a tensor, an array, or features with a `to` method to `device`. None stays None."""
    if not isinstance(values, Tensor | np.ndarray):
        return None if values is None else values.to(device)
    tensor = torch.as_tensor(values)
    # Pinned memory makes a copy to a GPU asynchronous.
    if device.type == "cuda" and tensor.is_cpu and not tensor.requires_grad:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def get_free_memory(device: torch.device) -> int:
    """Return the free bytes on a CUDA `device`, or the host's memory limit for other devices."""
    if device.type != "cuda":
        return get_memory_limit()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
