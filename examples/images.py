"""Classify scikit-learn's 8 × 8 digit images as grid graphs. Requires scikit-learn.

With each edge's direction as its relation, the network is convolutional. Without relations, its
only structural input is pixel adjacency. Without edges, it has only the pixel intensities.
"""

import argparse

import numpy as np
import polars as pl
from sklearn.datasets import load_digits

import khop
from khop.tables import Data

MODELS = {
    "grid with directions": {"model": "relational", "relation": "offset", "directed": True},
    "undirected grid": {"model": "sage"},
}


def create_tables(num_images: int) -> Data:
    pixels, digits = (values[:num_images] for values in load_digits(return_X_y=True))
    images = pl.DataFrame({"image": np.arange(len(digits)), "digit": digits})
    nodes = images.select("image").join(pl.DataFrame({"id": np.arange(64)}), how="cross")
    grid = khop.grid(8, 8)
    edges = pl.DataFrame({"source": grid.source, "target": grid.target, "offset": grid.relation})
    edges = edges.filter(pl.col("source") < pl.col("target"))  # khop adds the reverse edges.
    return khop.read(
        graphs=images,
        nodes=nodes.sort("image", "id").with_columns(intensity=pixels.ravel()),
        edges=images.select("image").join(edges, how="cross"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1797)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    data = create_tables(arguments.images)
    print("Test accuracy")
    for name, options in MODELS.items():
        common_options = {"hidden": 32, "structure": False, "lr": 0.01, "epochs": arguments.epochs}
        metrics = khop.GraphPredictor(**common_options, **options).fit(data).metrics_
        print(f"  {name:<22}{metrics['test']['accuracy']:.3f}", flush=True)
    print(f"  {'no edges':<22}{metrics['baselines']['no_edges']['test']['accuracy']:.3f}")


if __name__ == "__main__":
    main()
