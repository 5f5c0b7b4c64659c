"""Classify sequences as directed path graphs, whose edge direction encodes the order.

Each sequence contains GATC or its reverse, CTAG. Neither an undirected path graph nor the letter
counts can distinguish the two.
"""

import argparse

import numpy as np
import polars as pl

import khop
from khop.tables import Data

MOTIFS = "GATC", "CTAG"


def create_tables(num_sequences: int) -> Data:
    rng, texts = np.random.default_rng(0), []
    while len(texts) < num_sequences:
        text = "".join(rng.choice(list("ACGT"), rng.integers(10, 30)))
        if sum(motif in text for motif in MOTIFS) == 1:
            texts.append(text)
    sequences = pl.DataFrame({"text": texts}).with_row_index("sequence")
    letters = sequences.select("sequence", letter=pl.col("text").str.split("")).explode("letter")
    letters = letters.with_columns(id=pl.int_range(pl.len()).over("sequence"))
    return khop.read(
        graphs=sequences.select("sequence", forward=pl.col("text").str.contains(MOTIFS[0])),
        nodes=letters,
        edges=letters.filter(pl.col("id") > 0).select(
            "sequence", source=pl.col("id") - 1, target="id"
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args()
    data = create_tables(arguments.sequences)
    print("Test accuracy")
    for name, directed in ("directed chain", True), ("undirected chain", False):
        options = {"model": "sage", "structure": False, "lr": 0.01, "epochs": arguments.epochs}
        metrics = khop.GraphPredictor(directed=directed, **options).fit(data).metrics_
        print(f"  {name:<18}{metrics['test']['accuracy']:.3f}", flush=True)
    print(f"  {'no edges':<18}{metrics['baselines']['no_edges']['test']['accuracy']:.3f}")


if __name__ == "__main__":
    main()
