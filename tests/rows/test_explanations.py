"""The log, report and explanations of a database task."""

import json
import re

import numpy as np
import polars as pl
import pytest

import khop
from khop.cli import run
from khop.errors import DataError, OptionError
from tests.rows.databases import alter_later_rows
from tests.rows.example_tables import to_date

USER_COUNT, TICKET_COUNT, CUTOFF = 500, 3_000, to_date(300)
TICKETS, SEVERITY = "<b>tickets", "<i>severity"
SCHEMA = {
    "users": {"primary_key": "user_id", "time_column": None, "foreign_keys": {}},
    TICKETS: {
        "primary_key": "ticket_id",
        "time_column": "time",
        "foreign_keys": {"user_id": "users"},
    },
}


def create_tables():
    """Return the tables, and labels that are 1 after a ticket with a high severity."""
    rng = np.random.default_rng(0)
    tickets = pl.DataFrame(
        {
            "ticket_id": range(TICKET_COUNT),
            "user_id": rng.integers(USER_COUNT, size=TICKET_COUNT),
            "time": [to_date(day) for day in rng.integers(360, size=TICKET_COUNT).tolist()],
            SEVERITY: rng.random(TICKET_COUNT) + 9 * (rng.random(TICKET_COUNT) < 0.1),
            "length": rng.random(TICKET_COUNT),
        }
    )
    users = pl.DataFrame({"user_id": range(USER_COUNT), "age": rng.integers(18, 80, USER_COUNT)})
    severe = tickets.filter(pl.col(SEVERITY) > 9, pl.col("time") <= CUTOFF)
    label = pl.col("user_id").is_in(severe["user_id"].implode()).cast(pl.Int64)
    labels = users.select("user_id", time=CUTOFF, label=label)
    return {"users": users, TICKETS: tickets}, labels, severe


TABLES, LABELS, SEVERE_TICKETS = create_tables()
DRIVING_TICKETS = SEVERE_TICKETS.filter(pl.col("user_id").is_unique()).head(3)


@pytest.fixture(scope="module")
def data():
    return khop.read(database=TABLES, schema=SCHEMA)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explanations") / "run"
    data = khop.read(database=TABLES, schema=SCHEMA, labels=LABELS)
    khop.RowPredictor(model="boosting", effort="quick").fit(data).save(directory)
    return directory


def test_report_draws_the_schema_and_ranks_the_driving_column_first(run_directory):
    importance = json.loads((run_directory / "metrics.json").read_text())["importance"]
    assert next(iter(importance["tables"])) == TICKETS
    assert importance["columns"][f"{TICKETS}.{SEVERITY}"] > 0.8
    page = (run_directory / "report.html").read_text()
    assert "<title>&lt;b&gt;tickets.user_id → users</title>" in page
    assert "&lt;b&gt;tickets.&lt;i&gt;severity" in page
    assert TICKETS not in page
    assert SEVERITY not in page


def test_log_describes_the_tables_and_the_split(capsys):
    query = "PREDICT COUNT(tickets.*, 0, 30, days) = 0 FOR EACH users.user_id"
    data = khop.read(database={"users": TABLES["users"], "tickets": TABLES[TICKETS]})
    khop.RowPredictor(query=query, model="boosting", effort="quick", quiet=False).fit(data)
    log = capsys.readouterr().err
    assert "Table 'tickets': 3,000 rows, key 'ticket_id', time 'time', refers to 'users'" in log
    assert re.search(r"Split test: [\d,]+ examples at .* labels until \d{4}-", log)


@pytest.mark.parametrize("model_name", ["boosting", "sage"])
def test_driving_row_is_ranked_first(model_name, run_directory, data):
    model = khop.load(run_directory)
    if model_name == "sage":
        model = khop.RowPredictor(model="sage", effort="quick", steps=60)
        model.fit(khop.read(database=TABLES, schema=SCHEMA, labels=LABELS))
    probabilities = model.predict(data, at=CUTOFF)[:, -1]
    for ticket_id, user_id in DRIVING_TICKETS.select("ticket_id", "user_id").rows():
        explanation = model.explain(data, user_id, at=CUTOFF)
        assert explanation.rows.row(0)[:2] == (TICKETS, str(ticket_id))
        assert explanation.columns["column"][0] == f"{TICKETS}.{SEVERITY}"
        probability = explanation.to_dict()["probability"]
        assert probability == pytest.approx(probabilities[user_id], abs=1e-5)


def test_effect_equals_the_change_when_the_row_is_deleted(run_directory, data):
    model, (ticket_id, user_id, *_) = khop.load(run_directory), DRIVING_TICKETS.row(0)
    tickets = TABLES[TICKETS].filter(pl.col("ticket_id") != ticket_id)
    before, after = (
        model.predict(source, at=CUTOFF)[user_id, -1]
        for source in (data, khop.read(database=TABLES | {TICKETS: tickets}))
    )
    expected = np.log(before / (1 - before)) - np.log(after / (1 - after))
    effect = model.explain(data, user_id, at=CUTOFF).rows["effect"][0]
    assert effect == pytest.approx(expected, rel=0.01)


def test_later_rows_change_no_explanation(run_directory, data):
    model, user_id = khop.load(run_directory), DRIVING_TICKETS["user_id"][0]
    altered = khop.read(database=alter_later_rows(TABLES, SCHEMA, CUTOFF))
    first, second = (model.explain(source, user_id, at=CUTOFF) for source in (data, altered))
    assert first.to_dict() == second.to_dict()


def test_command_prints_json_and_writes_an_escaped_page(run_directory, tmp_path, capsys):
    (database := tmp_path / "database").mkdir()
    for name, table in TABLES.items():
        table.write_csv(database / f"{name}.csv")
    ticket_id, user_id, *_ = map(str, DRIVING_TICKETS.row(0))
    command = ["explain", str(run_directory), "--database", str(database)]
    options = ["--at", f"{CUTOFF:%Y-%m-%d}", "--json", "--out", str(tmp_path / "why.html")]
    assert run([*command, "--row", user_id, *options]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["key"] == ticket_id
    page = (tmp_path / "why.html").read_text()
    assert f"&lt;b&gt;tickets {ticket_id}" in page
    assert TICKETS not in page
    assert run([*command, "--node", user_id]) != 0
    assert "--row KEY" in capsys.readouterr().err


def test_row_without_visible_neighbours_is_drawn_alone(run_directory, data):
    explanation = khop.load(run_directory).explain(data, 1, at=to_date(-1))
    assert explanation.rows.is_empty()
    assert "users 1" in explanation.to_html()


def test_unknown_row_or_label_is_an_error(run_directory, data):
    with pytest.raises(DataError, match="'users' has no row 'ann'"):
        khop.load(run_directory).explain(data, "ann")
    with pytest.raises(OptionError, match="no label 'churn'"):
        khop.load(run_directory).explain(data, 1, label="churn")
