from datetime import datetime, time, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from khop import DataError, OptionError
from khop.data.inspection import Inspection
from khop.preprocessing.encoders import ENCODER_TYPES

NUM_ROWS = 60
RNG = np.random.default_rng(0)
WORDS = ["graph", "table", "node", "edge", "fast", "small", "red", "blue", "old", "new"]
TIMESTAMPS = [
    datetime(2024, 1, 1) + timedelta(hours=int(h)) for h in RNG.integers(0, 9000, NUM_ROWS)
]
VECTORS = RNG.normal(size=(NUM_ROWS, 3)).tolist()


def sample_values(*values):
    return [values[i] for i in RNG.integers(len(values), size=NUM_ROWS)]


COLUMNS = {
    "flag": ("boolean", sample_values("yes", "No", "n/a")),
    "bit": ("boolean", sample_values(0, 1)),
    "income": ("number", RNG.permutation(10**6)[:NUM_ROWS]),
    "rooms": ("number", sample_values("1", "2", "3", "NA")),
    "mass": ("number", sample_values("1.5 kg", "12 kg", "3 kg")),
    "fee": ("number", sample_values(Decimal("1.50"), Decimal("2.25"), Decimal("9"))),
    "wait": ("number", [timestamp - TIMESTAMPS[0] for timestamp in TIMESTAMPS]),
    "seen": ("date", TIMESTAMPS),
    "seen_text": ("date", [f"{timestamp:%d %b %Y %H:%M}" for timestamp in TIMESTAMPS]),
    "colour": ("category", sample_values("red", "dark blue", "NA")),
    "children": ("category", sample_values("0", "1", "2", "3+")),
    "area": ("category", sample_values("01234", "20095", "80331")),
    "store_id": ("category", sample_values(3, 17, 40)),
    "residue": ("category", sample_values("F", "N", "Y")),
    "opens": ("number", sample_values(time(8), time(9))),
    "genres": ("tokens", sample_values("a|b", "b", "c | a")),
    "topics": ("tokens", sample_values("a, b", "b", "c, a")),
    "saved_list": ("tokens", sample_values("['a', 'b c']", "[]", "['a']")),
    "word_ids": ("tokens", sample_values([1, 5], [5], [2, 7, 1])),
    "embedding": ("vector", VECTORS),
    "array": ("vector", pl.Series(np.array(VECTORS, dtype=np.float32))),
    "saved_vector": ("vector", [str(vector) for vector in VECTORS]),
    "printed_vector": ("vector", [str(np.array(vector)) for vector in VECTORS]),
    "title": ("text", [" ".join(RNG.choice(WORDS, 4)) for _ in range(NUM_ROWS)]),
    "chinese": (
        "text",
        ["".join(RNG.choice(list("图表节点边快小红蓝"), 6)) for _ in range(NUM_ROWS)],
    ),
    "email": ("identifier", [f"user{i}@example.org" for i in range(NUM_ROWS)]),
    "customer_id": ("identifier", RNG.permutation(10**6)[:NUM_ROWS]),
    "row": ("identifier", np.arange(NUM_ROWS)),
    "plate": (
        "category",
        sample_values(*(f"{1000 + i} A{letter}" for i, letter in enumerate("ABCDEFGHIJKLMNOPQ"))),
    ),
    "location": ("vector", [f"{x:.4f}, {y:.4f}" for x, y, _ in VECTORS]),
    "cost": ("number", sample_values("USD 1.50", "USD 20", "USD 3")),
    "fold": ("split", sample_values("Train", "valid", "test")),
    "checkbox": ("category", ["x"] * NUM_ROWS),  # Not constant: the last row becomes null.
    "empty": ("constant", [None] * NUM_ROWS),
}


def to_matrix(dataset):
    features = dataset.graph.nodes.features
    return np.hstack([features.dense, features.sparse.toarray()])


def assert_same_features(actual, expected, rows=slice(None)):
    assert np.array_equal(to_matrix(actual), to_matrix(expected)[rows])


@pytest.mark.parametrize("name", COLUMNS)
def test_inferred_kind_encodes_new_rows_like_training_rows(
    name, ring, fit_dataset, transform_dataset
):
    kind, values = COLUMNS[name]
    edges, nodes = ring(**{name: values})
    nodes = nodes.with_columns(pl.when(pl.col("id") < NUM_ROWS - 1).then(name))
    dataset = fit_dataset(edges, nodes, features=name)
    assert Inspection(dataset).column_kinds == {name: kind}
    assert np.isfinite(to_matrix(dataset)).all()

    no_edges = edges.clear()
    for rows in [5, 2], [NUM_ROWS - 1]:  # The last row has a missing value.
        assert_same_features(transform_dataset(dataset, no_edges, nodes[rows]), dataset, rows)
    untyped_null = pl.DataFrame({"id": ["new"], name: [None]})
    assert_same_features(transform_dataset(dataset, no_edges, untyped_null), dataset, [-1])


def test_encoding_is_invariant_to_row_and_column_order(ring, fit_dataset, transform_dataset):
    edges, nodes = ring(**{name: values for name, (_, values) in COLUMNS.items()})
    dataset, order = fit_dataset(edges, nodes), RNG.permutation(NUM_ROWS)
    shuffled = fit_dataset(edges[order], nodes[order])
    assert Inspection(shuffled).column_kinds == Inspection(dataset).column_kinds
    assert np.allclose(to_matrix(shuffled), to_matrix(dataset)[order], atol=1e-6)
    reordered = transform_dataset(dataset, edges, nodes[order].select(nodes.columns[::-1]))
    assert np.array_equal(to_matrix(reordered), to_matrix(dataset)[order])


@pytest.mark.parametrize(
    ("clean", "formatted"),
    [
        (["red", "blue", "red", None], ["Red ", "BLUE", "red", "#N/A"]),
        (["a|b", "dark red", "b"], ["b | a", "Dark Red", "b"]),
        (["2024-01-01", "2023-11-01", None], ["Jan 2024", "11/2023", "0000-00-00"]),
        (["2024-01-31", "2024-03-05"], ["Wednesday, January 31, 2024", "2024年3月5日"]),
        ([30_600, 3_660, 86_340], ["8:30", "01:01", "23:59"]),
        ([1.5, 20, 3], ["EUR 1,50", "EUR 20", "'3"]),
    ],
)
def test_equivalent_spellings_have_equal_encodings(
    clean, formatted, ring, fit_dataset, transform_dataset
):
    dataset = fit_dataset(*ring(x=pl.Series(clean, strict=False)), features="x")
    assert_same_features(fit_dataset(*ring(x=formatted), features="x"), dataset)
    assert_same_features(transform_dataset(dataset, *ring(x=formatted)), dataset)


@pytest.mark.parametrize("kind", ENCODER_TYPES)
def test_overridden_kind_encodes_or_raises_data_error(kind, ring, fit_dataset):
    for name in "bit", "colour", "seen", "word_ids", "array", "title", "empty":
        try:
            dataset = fit_dataset(*ring(x=COLUMNS[name][1]), features="x", kind={"x": kind})
            assert Inspection(dataset).column_kinds["x"] in (kind, "constant")
        except DataError as error:
            assert "column 'x'" in str(error)


def test_unknown_kind_error_lists_valid_kinds(ring, fit_dataset):
    with pytest.raises(OptionError, match="category"):
        fit_dataset(*ring(x=[1, 2, 3]), kind="x=colour")


@pytest.mark.parametrize("values", [1e15 + np.arange(200) / 2, np.exp(np.arange(200) * 3.0)])
def test_quantile_encoding_is_monotonic_and_standardized(values, ring, fit_dataset):
    scores = to_matrix(fit_dataset(*ring(x=values), features="x"))[:, 0]
    assert (np.diff(scores) >= 0).all() and len(np.unique(scores)) > 50
    assert abs(scores.mean()) < 0.2 and 0.8 < scores.std() < 1.2


def test_missing_value_sets_indicator_and_leaves_other_rows_unchanged(ring, fit_dataset):
    complete = to_matrix(fit_dataset(*ring(x=[1.0, 2.5, 4.0]), features="x"))
    with_missing = to_matrix(fit_dataset(*ring(x=[1.0, 2.5, 4.0, float("nan")]), features="x"))
    assert with_missing.tolist() == [[score, 0] for (score,) in complete.tolist()] + [[0, 1]]


def test_unseen_and_rare_categories_encode_as_zeros(ring, fit_dataset, transform_dataset):
    edges, nodes = ring(x=[f"c{i // 2}" for i in range(400)] + ["once"])
    dataset = fit_dataset(edges, nodes, features="x")
    assert dataset.graph.nodes.features.sparse.sum(axis=1).tolist() == [1] * 400 + [0]
    new = transform_dataset(dataset, *ring(x=["c7", "never"]))
    assert new.graph.nodes.features.sparse.sum(axis=1).tolist() == [1, 0]
    assert "'never'" in new.notes[0]


@pytest.mark.parametrize("max_count", [1, 9])
def test_wide_sparse_columns_stay_sparse(max_count, ring, fit_dataset, save):
    counts = RNG.integers(1, max_count + 1, (200, 100)) * (RNG.random((200, 100)) < 0.05)
    edges, nodes = ring(**{f"w{i}": column for i, column in enumerate(counts.T)})
    features = fit_dataset(edges, save("n.csv", nodes.write_csv())).graph.nodes.features
    assert features.dense.shape == (200, 0)
    assert np.array_equal(features.sparse.toarray() > 0, counts > 0)


@pytest.mark.parametrize(
    "texts",
    [
        ["Red Apple pie", "red apples", "blue sky"],
        ["Красное яблоко", "красное вино", "синее небо"],
        ["中国好声音", "中国新闻", "東京タワー"],
        ["लाल सेब", "लाल शराब", "नीला आकाश"],
    ],
)
def test_texts_with_shared_words_have_high_cosine_similarity(texts, ring, fit_dataset):
    rows = to_matrix(fit_dataset(*ring(x=texts), features="x"))
    assert np.allclose((rows**2).sum(axis=1), 1)
    assert rows[0] @ rows[1] > 0.1 > rows[0] @ rows[2]


def test_vector_dimensions_share_one_scale(ring, fit_dataset):
    vectors = np.array(VECTORS) * [1, 10, 100] + 1e9
    encoded = to_matrix(fit_dataset(*ring(x=vectors.tolist()), features="x"))
    ratios = np.diff(encoded, axis=0) / np.diff(vectors, axis=0)
    assert np.allclose(ratios, ratios[0, 0], rtol=1e-2)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1.5", "inf", "2"], "row 3, column 'x': 'inf' is infinite"),
        (["1.5", "2.5", "about 3", "4"], "row 4, column 'x': 'about 3' is not a number"),
        (["1", "2", "3"] * 20 + ["l"], "row 62, column 'x': 'l' is not a number"),
        ([f"{i}.5" for i in range(20)] + ["<0.1"] * 30, "row 22, column 'x': '<0.1'"),
        ([f"{i} {'kg' if i % 2 else 'g'}" for i in range(30)], "'0 g' .* in one unit"),
        ([f"{'$€'[i % 2]}{i}.50" for i in range(30)], "in one unit"),
        (["01/02/2024", "03/04/2024"], "column 'x': '01/02/2024' .*--dates day-first"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "row 4, .* is not a date like the others"),
        (["2024-02-28", "2024-02-30"], "row 3, .*'2024-02-30' is not a date"),
        (["1.234", "999", "12.500"], "'1.234' .*--decimal point"),
        (["[0.5, 1]", "[0.5, 2]", "[0.5]"], "row 4, .* is not a list of 2 numbers"),
    ],
)
def test_invalid_or_ambiguous_values_raise_at_fit(values, message, ring, fit_dataset, save):
    edges, nodes = ring(x=values)
    with pytest.raises(DataError, match=message):
        fit_dataset(edges, save("n.csv", nodes.write_csv(separator=";")), features="x")


@pytest.mark.parametrize(
    ("values", "option", "clean"),
    [
        (["01/02/2024", "02/01/2024"], {"dates": "day-first"}, ["2024-02-01", "2024-01-02"]),
        (["01/02/2024", "02/01/2024"], {"dates": "month-first"}, ["2024-01-02", "2024-02-01"]),
        (["1,234", "999"], {"decimal": "point"}, [1234, 999]),
        (["1.234", "999"], {"decimal": "comma"}, [1234, 999]),
        (["1,234", "999"], {"decimal": "comma"}, [1.234, 999.0]),
    ],
)
def test_option_resolves_ambiguous_values(
    values, option, clean, ring, fit_dataset, transform_dataset
):
    expected = fit_dataset(*ring(x=clean), features="x")
    assert_same_features(fit_dataset(*ring(x=values), features="x", **option), expected)
    assert_same_features(transform_dataset(expected, *ring(x=values), **option), expected)


def test_iso_dates_are_encoded_like_midnight_timestamps(ring, fit_dataset):
    dates = ["2024-02-29", "1969-12-31", None, "0999-01-01"]
    midnights = [date and f"{date} 00:00" for date in dates]
    actual, expected = (
        to_matrix(fit_dataset(*ring(x=x), features="x")) for x in (dates, midnights)
    )
    assert np.array_equal(actual, expected)


def test_date_order_from_training_applies_at_prediction(ring, fit_dataset, transform_dataset):
    dataset = fit_dataset(*ring(x=["01/02/2024", "01/20/2024", "03/05/2024"]), features="x")
    assert_same_features(transform_dataset(dataset, *ring(x=["01/02/2024"])), dataset, [0])


@pytest.mark.parametrize(
    ("train_values", "new_value", "message"),
    [
        (["1 kg", "2 kg"], "500 g", "its unit is 'g', but was 'kg'"),
        (["$1", "$2"], "€2", "its unit is '€'"),
        (["15%", "25%"], "0.25", "its unit is absent"),
        (["1,5", "2.000"], "2.000", "--decimal comma"),
        (["yes", "no"], "maybe", "'maybe' is neither true nor false"),
    ],
)
def test_invalid_or_ambiguous_values_raise_at_prediction(
    train_values, new_value, message, ring, fit_dataset, transform_dataset
):
    dataset = fit_dataset(*ring(x=train_values), features="x")
    with pytest.raises(DataError, match=message):
        transform_dataset(dataset, *ring(x=[new_value]))


def test_decimal_mark_from_training_applies_at_prediction(
    ring, fit_dataset, transform_dataset, save
):
    def write_tables(values):
        edges, nodes = ring(x=values)
        return edges, save("n.csv", nodes.write_csv(separator=";"))

    dataset = fit_dataset(*write_tables(["2.000", "1,5", "7"]), features="x")
    assert_same_features(transform_dataset(dataset, *write_tables(["2.000"])), dataset, [0])


def test_code_without_leading_zeros_matches_its_category(ring, fit_dataset, transform_dataset):
    dataset = fit_dataset(*ring(x=["01234", "007", "7"]), features="x")
    assert_same_features(transform_dataset(dataset, *ring(x=[1234, 7])), dataset, [0, 2])


def test_empty_column_at_prediction_adds_a_note(ring, fit_dataset, transform_dataset):
    new = transform_dataset(fit_dataset(*ring(x=[1.5, 2.5]), features="x"), *ring(x=[None, None]))
    assert to_matrix(new).tolist() == [[0], [0]]
    assert "every cell is empty" in new.notes[0]


def test_boolean_count_above_one_is_clipped(ring, fit_dataset, transform_dataset):
    dataset = fit_dataset(*ring(x=[0, 1, 0]), features="x")
    assert to_matrix(transform_dataset(dataset, *ring(x=[3, 0]))).tolist() == [[1], [0]]


def test_text_without_words_keeps_its_row(fit_dataset, ring):
    texts = ["the cat", "!!!", "the dog", None, "a cat"]
    features = fit_dataset(*ring(x=texts), features="x", kind="x=text").graph.nodes.features
    assert features.dense.any(axis=1).tolist() == [True, False, True, False, True]


def test_extreme_vector_is_clipped(fit_dataset, ring, transform_dataset):
    dataset = fit_dataset(*ring(x=[[0.5, 1.5], [1.5, 0.25]]), features="x")
    extreme = transform_dataset(dataset, *ring(x=[[1e90, 0.0], [0.0, -1e90]]))
    assert np.isfinite(to_matrix(extreme)).all()
