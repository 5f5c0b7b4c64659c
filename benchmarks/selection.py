"""The graphs, models and environments selected on the command line."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.environments import ENVIRONMENTS, Environment
from benchmarks.graphs import is_available
from benchmarks.measure import DATA


@dataclass(frozen=True)
class Selection:
    """The command line filters. An empty filter selects the suite's defaults."""

    graph: Sequence[str]
    model: Sequence[str]
    environment: Sequence[str]
    seconds: float

    def select_graphs(self, default: Sequence[str]) -> list[str]:
        names = self.graph or default
        if missing := [name for name in names if not is_available(name)]:
            print(
                f"\nSkipping {', '.join(missing)}: not in {DATA}. Set KHOP_DATA to their directory."
            )
        return [name for name in names if name not in missing]

    def select_models(self, available: Sequence[str]) -> list[str]:
        return [name for name in available if not self.model or name in self.model]

    def select_environments(self, default: Sequence[Environment]) -> list[Environment]:
        return [
            environment for environment in ENVIRONMENTS if str(environment) in self.environment
        ] or list(default)
