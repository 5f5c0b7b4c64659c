"""The types and codes of a record's nodes, and which types may attend to which."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Self

import numpy as np
import polars as pl

from khop.errors import OptionError
from khop.io.limits import MAX_RECORD_TYPES
from khop.io.table import format_values
from khop.preprocessing.column import Column, to_keys
from khop.preprocessing.factorize import get_indexer
from khop.tables.input_tables import KEY_SEPARATOR
from khop.utils.state import Serializable

RECORD_NODE_TYPE = "record"  # The type of the virtual node that represents a whole record.


@dataclass(frozen=True)
class RecordVocabulary(Serializable):
    types: Annotated[list[str], "types"]
    codes: Annotated[list[str], "codes"]
    attention_mask: Annotated[list[list[bool]], "allowed"]
    """Entry [i][j] is whether type i may attend to type j. The record node's type is last."""

    @classmethod
    def fit(
        cls, types: Column | None, codes: Column | None, rules: Sequence[str], directed: bool
    ) -> Self:
        names = types.keys.drop_nulls().unique().sort().to_list() if types else [""]
        if types and len(names) > MAX_RECORD_TYPES:
            raise types.make_error(
                f"it has {len(names):,} values, and the limit is {MAX_RECORD_TYPES} types. "
                "If these are codes, name the column with --code."
            )
        keys = _prefix_codes(types, codes).drop_nulls().unique().sort().to_list() if codes else []
        return cls(names, keys, _build_attention_mask(names, rules, directed).tolist())

    def transform(
        self, types: Column | None, codes: Column | None, num_nodes: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return each node's index in `self.types`, and its index in `self.codes` or -1."""
        type_indices = np.zeros(num_nodes, np.int32)
        if types:
            type_indices = get_indexer(types.keys, self.types)
            problem = f"is not among the types, {format_values(self.types)}. Every node needs one."
            types.reject_rows(np.flatnonzero(type_indices < 0), problem)
        return type_indices, get_indexer(_prefix_codes(types, codes), self.codes) if codes else None


def _prefix_codes(types: Column | None, codes: Column) -> pl.Series:
    """Prefix `codes` with `types`, so that diagnosis 12 differs from treatment 12."""
    return types.keys + KEY_SEPARATOR + codes.keys if types else codes.keys


def _build_attention_mask(types: list[str], rules: Sequence[str], directed: bool) -> np.ndarray:
    indices = {RECORD_NODE_TYPE: len(types)} | {name: index for index, name in enumerate(types)}
    pairs = {f"{a}:{b}": (indices[a], indices[b]) for a, b in product(indices, indices)}
    mask = np.full((len(types) + 1, len(types) + 1), not rules)
    for rule in rules:
        normalized = ":".join(to_keys(pl.Series(rule.split(":")).str.strip_chars()))
        if normalized not in pairs:
            raise OptionError(
                f"--attend cannot be {rule!r}. Give TYPE:TYPE, with types among "
                f"{format_values([*types, RECORD_NODE_TYPE], 12)}."
            )
        mask[pairs[normalized]] = True
    if not (mask[-1].any() or mask[:, -1].any()):
        mask[-1] = mask[:, -1] = True
    return mask if directed else mask | mask.T
