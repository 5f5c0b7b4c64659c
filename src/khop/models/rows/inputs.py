"""The inputs that all models of rows share."""

from dataclasses import dataclass

import numpy as np
import torch

from khop.data.graph_data import GraphData


@dataclass(frozen=True)
class RowInputs:
    graph: GraphData
    """Each table's `attributes["dates"]` holds its other date columns, as float64 Unix times."""
    table: str
    index: np.ndarray
    """Each example's row in `table`."""
    time: np.ndarray
    """Each example's cutoff."""
    horizon: float
    """The task's time scale in seconds, such as the length of its label window."""
    aggregates: np.ndarray
    """Standardized float32 [examples, features], with NaN for missing. It may be memory-mapped."""
    device: torch.device

    def __len__(self) -> int:
        return len(self.index)
