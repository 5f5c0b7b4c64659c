"""The time from which a row is visible, if it has no time of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import networkx as nx
import numpy as np

from khop.io.table import Table, format_count
from khop.tables.database.matching import find_dangling_rows
from khop.tables.database.schema import DatabaseSchema, ForeignKey

MIN_EVENT_FRACTION, MIN_EVENT_ROWS = 0.95, 20


@dataclass
class TimeResolver:
    """Completes `times`, which at first holds only the tables' own times, with NaN if missing."""

    schema: DatabaseSchema
    tables: Mapping[str, Table]
    parents: Mapping[str, Mapping[str, np.ndarray]]
    times: dict[str, np.ndarray]
    event_keys: dict[str, str]
    """By table, its `TableSchema.event_key`."""
    _is_unknown: dict[str, np.ndarray] = field(default_factory=dict)

    def resolve_times(self, infer_event_keys: bool) -> list[str]:
        """Complete `times`, and return notes on the rows whose time is unknown."""
        references = nx.DiGraph()
        references.add_nodes_from(self.tables)
        for name, table in self.schema.tables.items():
            references.add_edges_from((key.table, name) for key in table.foreign_keys)
        components, own_times, notes = nx.condensation(references), dict(self.times), []
        for component in nx.topological_sort(components):  # Parents come first.
            members = components.nodes[component]["members"]
            for name in sorted(members):
                # A key in a cycle, such as a customer's first order, does not date the row.
                keys = self.schema.tables[name].foreign_keys
                keys = [key for key in keys if key.table in self.times.keys() - members]
                if keys and name not in own_times:
                    if infer_event_keys and (event_key := self._infer_event_key(name, keys)):
                        self.event_keys[name] = event_key
                    self.times[name] = self._inherit_time(name, keys, not references[name])
                if name in self.times and (is_unknown := np.isnan(self.times[name])).any():
                    self._is_unknown[name] = is_unknown
                    self.times[name] = np.where(is_unknown, np.inf, self.times[name])
                    self._apply_first_references(name, own_times)
                    notes.append(
                        f"{self.tables[name].name}: no time for "
                        f"{format_count(is_unknown.sum(), 'row')}. Such a row is hidden until a "
                        "dated row refers to it."
                    )
        for name in self._is_unknown:
            self._apply_first_references(name, {n: self.times[n] for n in self.event_keys})
        return sorted(notes)

    def _gather_known_times(self, name: str, key: ForeignKey) -> np.ndarray:
        """Return the time of each row's parent, with NaN if it has none or that is unknown."""
        time = np.append(self.times[key.table], np.nan)
        if key.table in self._is_unknown:
            time[:-1][self._is_unknown[key.table]] = np.nan
        return time[self.parents[name][key.name]]

    def _infer_event_key(self, name: str, keys: list[ForeignKey]) -> str | None:
        """Return the key whose parent is nearly always the latest, as an item's order is."""
        if len(keys) < 2:
            return None
        latest = self._gather_known_times(name, keys[0])
        for key in keys[1:]:
            np.maximum(latest, self._gather_known_times(name, key), out=latest)
        row_count = np.count_nonzero(~np.isnan(latest))
        counts = [np.count_nonzero(self._gather_known_times(name, key) == latest) for key in keys]
        names = [
            k.name for k, n in zip(keys, counts, strict=True) if n >= MIN_EVENT_FRACTION * row_count
        ]
        return names[0] if len(names) == 1 and row_count >= MIN_EVENT_ROWS else None

    def _inherit_time(self, name: str, keys: list[ForeignKey], is_leaf: bool) -> np.ndarray:
        """Return the latest time of each row's parents, or NaN if it is unknown."""
        time = np.full(self.tables[name].frame.height, -np.inf)
        has_parent, event_key = np.zeros(len(time), bool), self.event_keys.get(name)
        for key in sorted(keys, key=lambda key: key.name == event_key):  # `fmax` would drop NaN.
            if event_key not in (None, key.name):
                np.fmax(time, self._gather_known_times(name, key), out=time)
                continue
            parents = self.parents[name][key.name]
            np.maximum(time, np.append(self.times[key.table], -np.inf)[parents], out=time)
            # The missing parent may be later than any cutoff.
            time[find_dangling_rows(self.tables[name], key.columns, parents)] = np.nan
            has_parent |= parents >= 0
        if is_leaf:  # An event, such as an item of no order, unlike a customer of no shop.
            time[~has_parent] = np.nan
        return time

    def _apply_first_references(self, name: str, child_times: Mapping[str, np.ndarray]) -> None:
        """Date the unknown rows of table `name` by the earliest child that refers to them."""
        first = np.append(self.times[name], np.inf)  # The last entry is for the parent -1.
        for child, time in child_times.items():
            for key in self.schema.tables[child].foreign_keys:
                if key.table == name:
                    np.fmin.at(first, self.parents[child][key.name], time)
        np.copyto(self.times[name], first[:-1], where=self._is_unknown[name])
