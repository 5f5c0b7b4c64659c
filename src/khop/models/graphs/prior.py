"""GCT's attention prior: the conditional probabilities of codes in a record (Choi et al., 2020)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from khop.data.graph_data import GraphData
from khop.graph import Graph, complete
from khop.utils.state import Serializable

FIXED_PRIOR = 0.5  # For self-loops, and between the record node and the other nodes.


@dataclass(frozen=True)
class CodePrior(Serializable):
    """The CSR matrix of P(code j | code i). The last row and column (unseen codes) are empty."""

    indptr: Annotated[Tensor, "indptr"]
    indices: Annotated[Tensor, "indices"]
    values: Annotated[Tensor, "values"]

    @classmethod
    def fit(cls, graph: GraphData, train_mask: np.ndarray, num_codes: int) -> Self:
        """Estimate P(code j | code i) from the records in `train_mask`."""
        codes = graph.nodes.attributes["code"]
        records = np.arange(len(train_mask)).repeat(graph.edges.graph.sizes.numpy())
        mask = train_mask[records] & (codes >= 0)
        entries = mask[mask], (records[mask], codes[mask])
        incidence = csr_array(entries, (len(train_mask), num_codes + 1)).astype(np.float32)
        counts = csr_array(incidence.T @ incidence).sorted_indices()
        values = counts.data / counts.diagonal().repeat(np.diff(counts.indptr))
        return cls(*map(torch.from_numpy, (counts.indptr, counts.indices, values)))

    def __post_init__(self) -> None:
        self._matrix.check_format()  # SciPy would not check the indices of a loaded file.

    @cached_property
    def _matrix(self) -> csr_array:
        arrays = self.values.numpy(), self.indices.numpy(), self.indptr.numpy()
        return csr_array(arrays, (len(self.indptr) - 1,) * 2)

    def create_graph(
        self, sizes: np.ndarray, types: np.ndarray, codes: np.ndarray, allowed_types: np.ndarray
    ) -> tuple[Graph, Tensor]:
        """Return the graph of unmasked pairs and each edge's prior. A record node has type -1."""
        pairs = complete(sizes)
        source, target = pairs.source.numpy(), pairs.target.numpy()
        mask = allowed_types[types[target], types[source]] | (source == target)
        source, target = source[mask], target[mask]
        values = self._matrix[codes[target], codes[source]] if len(source) else np.zeros(0)
        values[(source == target) | (types[source] < 0) | (types[target] < 0)] = FIXED_PRIOR
        values = values / np.bincount(target, values)[target]
        return Graph(source, target, sizes=sizes), torch.from_numpy(values).float()
