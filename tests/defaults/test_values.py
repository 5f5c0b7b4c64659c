"""Parsing of vectors, durations and dates in the text formats of other libraries."""

import numpy as np
import pandas as pd
import pytest
import torch

import khop

NUM_NODES = 40
RNG = np.random.default_rng(0)
EDGES = {"source": np.arange(NUM_NODES), "target": np.roll(np.arange(NUM_NODES), 1)}
VECTORS = RNG.integers(-999, 999, size=(NUM_NODES, 16)) / 1000
DURATIONS = pd.Series(pd.to_timedelta(RNG.integers(-1_000, 9_000, NUM_NODES), unit="min"))
DATES = pd.Series(
    pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.permutation(8_000)[:NUM_NODES], unit="h")
)
SECONDS = (DATES - pd.Timestamp("1970-01-01")).dt.total_seconds()


def read_values(values):
    labels = np.arange(NUM_NODES) % 2
    return khop.read(EDGES, pd.DataFrame({"id": range(NUM_NODES), "label": labels, "x": values}))


def fit_model(values):
    model = khop.NodePredictor(label="label", model="sage", epochs=2, hidden=8)
    return model.fit(read_values(values))


def assert_same_predictions(model, values):
    actual = model.predict(read_values(values))
    assert np.allclose(actual[:, -1], model.predictions_[:, -1], atol=1e-5)


def get_kind(values):
    return khop.inspect(read_values(values), label="label").to_dict()["columns"]["x"]


@pytest.fixture(scope="module")
def vector_model():
    return fit_model(VECTORS.tolist())


@pytest.fixture(scope="module")
def duration_model():
    return fit_model(DURATIONS)


@pytest.fixture(scope="module")
def date_model():
    return fit_model(DATES)


VECTOR_FORMATTERS = {
    "scalars": lambda row: str(list(row)),
    "float32 scalars": lambda row: str(list(row.astype(np.float32))),
    "line-wrapped array": str,
    "repr": lambda row: repr(row.astype(np.float32)),
    "one row": lambda row: str(row[None]),
    "tuple": lambda row: str(tuple(row.tolist())),
    "tuple of scalars": lambda row: str(tuple(row)),
    "tensor": lambda row: str(torch.tensor(row)),
    "tensor with gradient": lambda row: str(torch.tensor(row, requires_grad=True).float()),
    "list of tensors": lambda row: str(list(torch.tensor(row))),
}


@pytest.mark.parametrize("formatter", VECTOR_FORMATTERS)
def test_stringified_vectors_are_parsed(formatter, vector_model):
    values = list(map(VECTOR_FORMATTERS[formatter], VECTORS))
    assert_same_predictions(vector_model, values)
    assert get_kind(values) == get_kind(["NA", *values[1:]]) == "vector"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (str(np.arange(2_000) / 7), r"printed with '\.\.\.'"),
        (str(torch.arange(2_000) / 7), r"printed with '\.\.\.'"),
        (str([*VECTORS[0, 1:].tolist(), "x"]), "is not a list of numbers"),
        ("timeout", "is not a list of numbers"),
    ],
)
def test_unparsable_vector_is_an_error(value, message, vector_model):
    values = [*map(str, VECTORS[1:].tolist()), value]
    with pytest.raises(khop.DataError, match=f"row 39, column 'x'.*{message}"):
        vector_model.predict(read_values(values))
    with pytest.raises(khop.DataError, match=f"row 39, column 'x'.*{message}"):
        get_kind(values)


@pytest.mark.parametrize("dtype", [int, float])
def test_column_of_abbreviated_arrays_is_an_error(dtype):
    values = [str(np.arange(start, start + 2_000, dtype=dtype)) for start in range(NUM_NODES)]
    with pytest.raises(khop.DataError, match=r"printed with '\.\.\.'"):
        get_kind(values)


@pytest.mark.parametrize("formatter", [tuple, np.array, lambda tokens: list(np.array(tokens))])
def test_stringified_token_lists_are_parsed(formatter):
    tokens = [[["red", "dark blue"], ["red"], ["green", "red"]][i % 3] for i in range(NUM_NODES)]
    assert_same_predictions(fit_model(tokens), [str(formatter(row)) for row in tokens])


def test_negative_numbers_in_parentheses_are_not_tuples():
    assert get_kind([f"({index + 1},250.50)" for index in range(NUM_NODES)]) == "number"


DURATION_FORMATTERS = {
    "pandas": str,
    "python": lambda duration: str(duration.to_pytimedelta()),
    "iso": lambda duration: duration.isoformat(),
    "r": lambda duration: f"{duration.total_seconds() / 60:g} mins",
}


@pytest.mark.parametrize("formatter", DURATION_FORMATTERS)
def test_stringified_durations_are_parsed(formatter, duration_model):
    values = list(map(DURATION_FORMATTERS[formatter], DURATIONS))
    assert_same_predictions(duration_model, values)
    assert get_kind(values) == "number"


def test_numeric_durations_require_a_known_unit(duration_model):
    assert_same_predictions(duration_model, DURATIONS.dt.total_seconds())
    days = DURATIONS / pd.Timedelta(days=1)
    with pytest.raises(khop.DataError, match="has no unit"):
        duration_model.predict(read_values(days))
    with pytest.raises(khop.DataError, match="held plain numbers"):
        fit_model(days).predict(read_values(DURATIONS))


def test_unparsable_duration_is_an_error(duration_model):
    with pytest.raises(khop.DataError, match="'soon' is not a duration"):
        duration_model.predict(read_values([*map(str, DURATIONS[1:]), "soon"]))


@pytest.mark.parametrize(
    ("zone", "suffix"),
    [
        ("America/New_York", "%Z"),
        ("Europe/Berlin", "%Z"),
        ("America/Chicago", "%Z"),
        ("Europe/Moscow", "%Z"),
        ("America/Los_Angeles", "PT"),
        ("Asia/Kolkata", "GMT%z (%Z)"),
        ("Asia/Tokyo", "UTC+9"),
    ],
)
def test_time_zone_names_are_converted_to_utc(zone, suffix, date_model):
    local = DATES.dt.tz_localize("UTC").dt.tz_convert(zone)
    assert_same_predictions(date_model, local.dt.strftime(f"%Y-%m-%d %H:%M {suffix}"))


def test_unix_date_format_is_parsed(date_model):
    local = DATES.dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    values = local.dt.strftime("%a %b %d %H:%M:%S %Z %Y")
    assert_same_predictions(date_model, values)
    assert get_kind(values) == "date"


def test_trailing_period_adds_no_category():
    cities = ["Oslo", "Rome", "Acme Inc.", "Oslo"] * (NUM_NODES // 4)
    assert_same_predictions(fit_model(["Oslo.", *cities[1:]]), cities)
    assert_same_predictions(fit_model(cities), ["Oslo.", *cities[1:]])


@pytest.mark.parametrize("zone", ["IST", "CST", "XYT"])
def test_ambiguous_zone_name_is_an_error(zone):
    with pytest.raises(khop.DataError, match=f"{zone}'.* time zone that is ambiguous or unknown"):
        get_kind(DATES.dt.strftime(f"%Y-%m-%d %H:%M {zone}"))


@pytest.mark.parametrize(
    "values",
    [
        SECONDS / 86_400 + 25_569,
        SECONDS / 86_400,
        SECONDS,
        SECONDS * 1e3,
        SECONDS.astype(int) * 10**9,
    ],
)
def test_unit_of_numeric_dates_is_inferred(values, date_model):
    assert_same_predictions(date_model, values)
    assert_same_predictions(date_model, values.astype(str))


def test_numbers_outside_the_date_range_raise(date_model):
    with pytest.raises(khop.DataError, match="held dates in training"):
        date_model.predict(read_values(np.arange(NUM_NODES) + 2))
    birth_date_model = fit_model(pd.date_range("1930", "2020", periods=NUM_NODES))
    with pytest.raises(khop.DataError, match="could be spreadsheet serial days or days since 1970"):
        birth_date_model.predict(read_values(np.arange(NUM_NODES) + 15_000))
