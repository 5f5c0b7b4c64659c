"""Loading a saved model of any task."""

from os import PathLike
from pathlib import Path
from typing import Any

import khop
from khop.errors import DataError
from khop.persistence import model_file

ESTIMATORS = {
    "nodes": "NodePredictor",
    "links": "LinkPredictor",
    "graphs": "GraphPredictor",
    "rows": "RowPredictor",
    "embeddings": "Embedder",
}


def load(path: str | PathLike[str]) -> Any:
    """Load the estimator from `path`, a run directory or a model file."""
    state = model_file.read_state(path := Path(path))
    with model_file.report_corruption(path):
        if (task := state["task"]) not in ESTIMATORS:
            raise DataError(f"{path}: this khop cannot run a model of {task}. Upgrade khop.")
        return getattr(khop, ESTIMATORS[task])._from_state(state, path)
