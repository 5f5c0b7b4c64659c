"""RelBench's GraphSAGE recipe: python -m benchmarks.databases.relbench_script FORECAST SEED

The graph, encoders and layers are the `relbench` package's, and the settings are the defaults of
its example for entity tasks. It differs from that example in these ways:

- The tables are not cut at the test period, so it sees the same rows as khop.
- Text is embedded by all-MiniLM-L6-v2 instead of averaged GloVe vectors. That model is slower, so
  the time to load and run it is printed, and the comparison subtracts it.
- The validation split is not predicted again after training.
"""

import copy
import time
from functools import cached_property
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from relbench.base import Database, Table, TaskType
from relbench.modeling.graph import get_node_train_table_input, make_pkey_fkey_graph
from relbench.modeling.nn import HeteroEncoder, HeteroGraphSAGE, HeteroTemporalEncoder
from relbench.modeling.utils import get_stype_proposal
from torch_frame.config import TextEmbedderConfig
from torch_geometric import seed_everything
from torch_geometric.loader import NeighborLoader

from benchmarks.databases.forecasts import (
    ROLLING_FORECASTS,
    Forecast,
    parse_script_arguments,
    read_schema,
)

CHANNELS, FANOUT, AGGREGATION = 128, [128, 64], "sum"
EPOCHS, MAX_STEPS_PER_EPOCH, BATCH_SIZE, LR = 10, 2000, 512, 0.005
CLAMP_PERCENTILES = [2, 98]


class TimedTextEmbedder:
    seconds = 0.0

    @cached_property
    def model(self):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")

    def __call__(self, sentences: list[str]) -> torch.Tensor:
        start = time.perf_counter()
        vectors = torch.from_numpy(self.model.encode([str(text) for text in sentences]))
        self.seconds += time.perf_counter() - start
        return vectors


class EntityNetwork(torch.nn.Module):
    def __init__(self, graph, column_statistics, entity_table: str):
        super().__init__()
        columns = {name: frame.col_names_dict for name, frame in graph.tf_dict.items()}
        self.entity_table = entity_table
        self.row_encoder = HeteroEncoder(CHANNELS, columns, column_statistics)
        self.age_encoder = HeteroTemporalEncoder(list(graph.time_dict), CHANNELS)
        self.sage = HeteroGraphSAGE(*graph.metadata(), CHANNELS, AGGREGATION, len(FANOUT))
        self.output = torch.nn.Linear(CHANNELS, 1)

    def forward(self, batch) -> torch.Tensor:
        cutoffs = batch[self.entity_table].seed_time
        rows = self.row_encoder(batch.tf_dict)
        ages = self.age_encoder(cutoffs, batch.time_dict, batch.batch_dict)
        rows |= {name: rows[name] + age for name, age in ages.items()}
        entities = self.sage(rows, batch.edge_index_dict)[self.entity_table]
        return self.output(entities[: len(cutoffs)]).squeeze(1)


def read_frame(path) -> pd.DataFrame:
    """Read a table with times in nanoseconds, which `relbench` assumes."""
    frame = pd.read_parquet(path)
    return frame.astype(dict.fromkeys(frame.select_dtypes("datetime"), "datetime64[ns]"))


def read_task(forecast: Forecast) -> tuple[Database, pd.DataFrame]:
    """Return the database and the labels, with row indices as keys, which `relbench` requires."""
    schemas = read_schema(forecast.directory)
    frames = {name: read_frame(forecast.directory / f"{name}.parquet") for name in schemas}
    ids = {
        name: pd.Index(frames[name][schema["primary_key"]])
        for name, schema in schemas.items()
        if schema["primary_key"]
    }
    tables = {}
    for name, schema in schemas.items():
        primary_key, foreign_keys = schema["primary_key"], schema["foreign_keys"]
        for column, parent in (foreign_keys | ({primary_key: name} if primary_key else {})).items():
            indices = pd.Series(ids[parent].get_indexer(frames[name][column]), dtype="Int64")
            frames[name][column] = indices.mask(indices < 0)
        tables[name] = Table(frames[name], foreign_keys, primary_key, schema["time_column"])
    labels = read_frame(forecast.labels_path)
    entity_ids = ids[forecast.entity_table]
    return Database(tables), labels.assign(entity=entity_ids.get_indexer(labels[entity_ids.name]))


def create_loader(graph, forecast: Forecast, labels: pd.DataFrame, shuffle: bool) -> NeighborLoader:
    task = SimpleNamespace(
        entity_table=forecast.entity_table,
        entity_col="entity",
        target_col="label",
        task_type=TaskType.REGRESSION,  # Binary labels are read as floats too.
    )
    seeds = get_node_train_table_input(Table(labels, {}, time_col="date"), task)
    return NeighborLoader(
        graph,
        FANOUT,
        input_nodes=seeds.nodes,
        input_time=seeds.time,
        time_attr="time",
        temporal_strategy="uniform",
        transform=seeds.transform,
        batch_size=BATCH_SIZE,
        shuffle=shuffle,
    )


def main() -> None:
    arguments = parse_script_arguments(__doc__, ROLLING_FORECASTS)
    forecast = ROLLING_FORECASTS[arguments.forecast]
    seed_everything(arguments.seed)

    database, labels = read_task(forecast)
    embedder = TimedTextEmbedder()
    graph, column_statistics = make_pkey_fkey_graph(
        database, get_stype_proposal(database), TextEmbedderConfig(embedder, batch_size=256)
    )
    print("Excluded seconds:", embedder.seconds, flush=True)
    splits = dict(list(labels.groupby("split")))
    loaders = {
        split: create_loader(graph, forecast, rows, shuffle=split == "train")
        for split, rows in splits.items()
    }
    network = EntityNetwork(graph, column_statistics, forecast.entity_table)
    optimizer = torch.optim.Adam(network.parameters(), LR)
    is_regression = forecast.metric == "mae"
    compute_loss = torch.nn.L1Loss() if is_regression else torch.nn.BCEWithLogitsLoss()

    @torch.no_grad()
    def score_split(split: str) -> float:
        network.eval()
        y_pred = torch.cat([network(batch) for batch in loaders[split]]).numpy()
        if is_regression:
            y_pred = y_pred.clip(*np.percentile(splits["train"]["label"], CLAMP_PERCENTILES))
        return forecast.compute_score(splits[split]["label"], y_pred)

    best_score, best_state = -np.inf, None
    for epoch in range(1 if arguments.smoke else EPOCHS):
        start = time.perf_counter()
        network.train()
        for batch in islice(loaders["train"], 1 if arguments.smoke else MAX_STEPS_PER_EPOCH):
            optimizer.zero_grad()
            compute_loss(network(batch), batch[forecast.entity_table].y.float()).backward()
            optimizer.step()
        score = score_split("val")
        print(f"Epoch {epoch + 1}: {score:.4f}, {time.perf_counter() - start:.1f} s", flush=True)
        if forecast.sign * score >= best_score:
            best_score, best_state = forecast.sign * score, copy.deepcopy(network.state_dict())
    network.load_state_dict(best_state)
    print("Test score:", score_split("test"))


if __name__ == "__main__":
    main()
