"""The public forecasting tasks. The compared libraries' environments import this module too."""

import argparse
import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from benchmarks.measure import DATA

F1_TEST_START = datetime(2010, 1, 1)


@dataclass(frozen=True)
class Forecast:
    """A table of an entity's key, `date`, `label` and `split`, in the dataset's `tasks`."""

    dataset: str
    task: str
    entity_table: str
    window_days: int
    metric: str
    target: float
    frozen_at: datetime | None = None  # No later row and no test label is an input.

    @property
    def directory(self) -> Path:
        return DATA / self.dataset

    @property
    def labels_path(self) -> Path:
        return self.directory / "tasks" / f"{self.task}.parquet"

    @property
    def sign(self) -> int:
        """1 if a higher score is better, else -1."""
        return -1 if self.metric == "mae" else 1

    def compute_score(self, y_true, y_pred) -> float:
        from sklearn.metrics import mean_absolute_error, roc_auc_score

        return (mean_absolute_error if self.metric == "mae" else roc_auc_score)(y_true, y_pred)


ROLLING_FORECASTS = {
    "f1-dnf": Forecast("f1", "driver_dnf", "drivers", 30, "roc_auc", 0.84),
    "f1-top3": Forecast("f1", "driver_top3", "drivers", 30, "roc_auc", 0.925),
    "f1-position": Forecast("f1", "driver_position", "drivers", 60, "mae", 2.55),
    "cdnow-buys": Forecast("cdnow", "customer_buys", "customers", 91, "roc_auc", 0.842),
    "cdnow-spend": Forecast("cdnow", "customer_spend", "customers", 91, "mae", 8.9),
    "stack-badge": Forecast("stack_stats", "user_badge", "users", 91, "roc_auc", 0.85),
    "stack-posts": Forecast("stack_stats", "user_posts_again", "users", 91, "roc_auc", 0.875),
}
FORECASTS = ROLLING_FORECASTS | {
    f"{name}-frozen": replace(ROLLING_FORECASTS[name], target=target, frozen_at=F1_TEST_START)
    for name, target in {"f1-dnf": 0.74, "f1-top3": 0.82, "f1-position": 3.75}.items()
}


def read_schema(directory: Path) -> dict[str, dict]:
    return json.loads((directory / "schema.json").read_text())


def parse_script_arguments(description: str | None, names: Collection[str]) -> argparse.Namespace:
    """Parse the command line of a compared library's script."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("forecast", choices=names)
    parser.add_argument("seed", type=int)
    parser.add_argument("--smoke", action="store_true", help="train for one short epoch")
    return parser.parse_args()
