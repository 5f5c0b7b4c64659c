"""The same networks in each library.

Each library's module has `build_graph`, `build_network` and `aggregate`.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Edges:
    source: Tensor
    target: Tensor
    relation: Tensor
    num_nodes: int

    def filter_by_relation(self, relation: int) -> "Edges":
        mask = self.relation == relation
        return Edges(self.source[mask], self.target[mask], self.relation[mask], self.num_nodes)
