"""Kumo's local engine: python -m benchmarks.databases.kumo_script FORECAST SEED

It trains the plan that the engine suggests in its default run mode, on the same examples and split
as khop. That plan is a search of 2 or 4 trials. Its seed is set, and its explanations are turned
off to save it time. The engine needs no account or network.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow.parquet as pq
from kumo import engine
from kumoapi.train import TrainingTableSpec
from kumoapi.typing import Dtype

from benchmarks.databases.forecasts import (
    ROLLING_FORECASTS,
    Forecast,
    parse_script_arguments,
    read_schema,
)

# The engine needs a query for the task type and the window, even if the labels are supplied.
TARGETS = {
    "f1-dnf": "COUNT(results.* WHERE results.statusId != 1, {window}) > 0",
    "f1-top3": "MIN(qualifying.position, {window}) <= 3",
    "f1-position": "AVG(results.positionOrder, {window})",
    "cdnow-buys": "COUNT(purchases.*, {window}) > 0",
    "cdnow-spend": "SUM(purchases.amount, {window})",
}


def create_graph(directory: Path) -> engine.Graph:
    connector, tables, edges = engine.FileConnector(root_dir=str(directory)), {}, []
    for name, schema in read_schema(directory).items():
        # The engine asks for the type of Arrow's large strings to be declared.
        fields = pq.read_schema(directory / f"{name}.parquet")
        strings = [field.name for field in fields if field.type == "large_string"]
        tables[name] = engine.Table.from_source_table(
            connector[f"{name}.parquet"],
            primary_key=schema["primary_key"],
            time_column=schema["time_column"],
            dtypes=dict.fromkeys(strings, Dtype.string),
        )
        edges += [engine.Edge(name, *key) for key in schema["foreign_keys"].items()]
    return engine.Graph(tables, edges)


def write_examples(forecast: Forecast, key: str, directory: Path):
    """Write the labels under the engine's column names, and return them as a source table."""
    labels = pd.read_parquet(forecast.labels_path)
    examples = {
        "ENTITY1": labels[key],
        "TIMESTAMP": labels["date"],
        "TARGET1": labels["label"],
        "SPLIT": labels["split"].map({"train": 0, "val": 1, "test": 2}),
    }
    directory.mkdir()
    pd.DataFrame(examples).to_parquet(directory / "examples.parquet")
    return engine.FileConnector(root_dir=str(directory))["examples.parquet"]


def main() -> None:
    arguments = parse_script_arguments(__doc__, TARGETS)
    forecast = ROLLING_FORECASTS[arguments.forecast]
    key = read_schema(forecast.directory)[forecast.entity_table]["primary_key"]
    target = TARGETS[arguments.forecast].format(window=f"0, {forecast.window_days}, days")

    with TemporaryDirectory() as directory:
        engine.configure(scratch_dir=str(Path(directory, "scratch")))
        graph = create_graph(forecast.directory)
        snapshot = graph.snapshot()
        query = engine.PredictiveQuery(
            graph, f"PREDICT {target} FOR EACH {forecast.entity_table}.{key}"
        )
        examples = engine.TrainingTable.from_source_table(
            write_examples(forecast, key, Path(directory, "labels")),
            TrainingTableSpec(split_col="SPLIT"),
            pq=query,
            snapshot=snapshot,
        )
        plan = query.suggest_model_plan(snapshot)
        plan.training_job.manual_seed = arguments.seed
        plan.training_job.disable_explain = True
        if arguments.smoke:
            plan.training_job.num_experiments = plan.optimization.max_epochs = 1
            plan.optimization.max_steps_per_epoch = plan.optimization.min_steps_per_epoch
        holdout = engine.Trainer(plan).fit(examples, snapshot=snapshot).holdout_df()
    y_pred = holdout["TARGET_PRED" if forecast.metric == "mae" else "True_PROB"]
    print("Test score:", forecast.compute_score(holdout["TARGET"].astype(float), y_pred))


if __name__ == "__main__":
    main()
