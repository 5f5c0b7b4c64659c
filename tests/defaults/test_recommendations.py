"""Tests of recommendations for unseen users, and with ratings, weights or duplicate rows."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop

GENRES, FILM_COUNT, USER_COUNT = ["horror", "comedy", "drama", "western"], 25, 160


def make_ratings():
    """Return ten high ratings per user in one genre, and one low rating in each other genre."""
    rng, rows = np.random.default_rng(0), []
    for user in range(USER_COUNT):
        genre = GENRES[user % 4]
        liked = rng.choice(FILM_COUNT, 10, replace=False)
        rows += [(f"u{user}", f"{genre}{film}", rng.integers(7, 11)) for film in liked]
        for other_genre in set(range(4)) - {user % 4}:
            rows.append(
                (f"u{user}", f"{GENRES[other_genre]}{rng.integers(FILM_COUNT)}", rng.integers(1, 4))
            )
    rows += [(f"u{user}", "blockbuster", 9) for user in range(0, USER_COUNT, 3)]
    frame = pl.DataFrame(rows, ["user_id", "item_id", "rating"], orient="row")
    return frame.with_columns(day=rng.integers(100, size=len(frame)))


def make_user_ratings(user, genre, rating, film_count=8):
    films = [f"{genre}{film}" for film in range(film_count)]
    rows = pl.DataFrame({"user_id": user, "item_id": films, "rating": rating, "day": 99})
    return rows.cast(dict(RATINGS.schema))


def fit_model(edges, tables=None, **options):
    options = {"epochs": 8, "dim": 16, "threads": 1} | options
    return khop.LinkPredictor(**options).fit(khop.read(edges, **tables or {}))


def count_recommended(top_k, user, genre):
    return top_k.filter(user_id=user)["item_id"].str.starts_with(genre).sum()


RATINGS = make_ratings()
NEW_ROWS = pl.concat([make_user_ratings("ann", "horror", 9), make_user_ratings("bob", "comedy", 9)])


@pytest.mark.parametrize(
    "options",
    [{}, {"time": "day"}, {"weight": "rating"}, {"edge_features": "rating", "model": "gin"}],
    ids=str,
)
def test_passing_only_new_rows_equals_passing_the_full_history(options, tmp_path):
    fit_model(RATINGS, **options).save(tmp_path / "run")
    model, full_data = khop.load(tmp_path / "run"), khop.read(pl.concat([RATINGS, NEW_ROWS]))
    top_k = model.predict(khop.read(NEW_ROWS), top=5)
    expected = model.predict(full_data, pl.DataFrame({"user_id": ["ann", "bob"]}), top=5)
    assert_frame_equal(top_k, expected, abs_tol=1e-4)
    assert not set(top_k["item_id"]) <= set(NEW_ROWS["item_id"])
    embeddings = model.embed(khop.read(NEW_ROWS))
    assert set(embeddings["id"]) == {"ann", "bob", *NEW_ROWS["item_id"]}


@pytest.mark.parametrize("options", [{}, {"time": "day"}], ids=str)
def test_popularity_comes_from_the_training_history(options):
    model = fit_model(RATINGS, model="lightgcn", **options)
    later_data = khop.read(NEW_ROWS.with_columns(day=10_000))
    top_k = model.predict(later_data, pl.DataFrame({"user_id": ["unknown"]}), top=1)
    assert top_k["item_id"].item() == "blockbuster"


def test_training_nodes_are_recommended_to_a_new_node_of_a_homogeneous_graph():
    rows = [(node, (node + step) % 100) for node in range(100) for step in (1, 2, 3)]
    model = fit_model(pl.DataFrame(rows, ["source", "target"], orient="row"))
    top_k = model.predict(khop.read({"source": [500, 500], "target": [50, 51]}), top=3)
    assert set(top_k["source"]) == {"500", "50", "51"}
    assert top_k.filter(source="500")["target"].cast(int).is_between(46, 55).all()


def test_passing_only_new_rows_works_with_an_item_table():
    films = RATINGS.select("item_id").unique(maintain_order=True)
    tables = {"target_nodes": films.with_columns(genre=pl.col("item_id").str.head(5))}
    model = fit_model(RATINGS, tables, model="gcn")
    top_k = model.predict(khop.read(NEW_ROWS, **tables), top=5)
    full_data = khop.read(pl.concat([RATINGS, NEW_ROWS]), **tables)
    expected = model.predict(full_data, pl.DataFrame({"user_id": ["ann", "bob"]}), top=5)
    assert_frame_equal(top_k, expected, abs_tol=1e-4)


@pytest.mark.parametrize("has_features", [False, True])
@pytest.mark.parametrize("row_count", [12, 200])
def test_new_links_between_training_nodes_extend_the_history(has_features, row_count):
    films = RATINGS.select("item_id").unique(maintain_order=True)
    films = films.with_columns(genre=pl.col("item_id").str.head(5))
    tables = {"target_nodes": films} if has_features else {}
    edges = RATINGS.sample(fraction=1, shuffle=True, seed=0)
    old_edges, new_edges = edges[row_count:], edges[:row_count]
    model = fit_model(old_edges, tables, epochs=2)
    top_k = model.predict(khop.read(new_edges, **tables), top=5)
    full_data = khop.read(pl.concat([old_edges, new_edges]), **tables)
    expected = model.predict(full_data, top_k.select("user_id").unique(maintain_order=True), top=5)
    assert_frame_equal(top_k, expected, abs_tol=1e-4)


def test_held_out_links_are_not_added_to_the_training_split():
    edges = RATINGS.unique(["user_id", "item_id"], maintain_order=True).sample(fraction=1, seed=0)
    train, test = edges[::3], pl.concat([edges[1::3], edges[2::3]])
    model = fit_model(train, {"test_edges": test}, epochs=2)
    top_k = model.predict(khop.read(train), top=10)  # Known links are never recommended.
    assert len(top_k.join(test, on=["user_id", "item_id"])) > 100


def test_a_small_graph_that_reuses_the_ids_is_rejected():
    rng = np.random.default_rng(0)
    edges, other = (
        pl.DataFrame(rng.integers(size, size=(4 * size, 2)), ["source", "target"])
        for size in (300, 40)
    )
    with pytest.raises(khop.DataError, match="another graph"):
        fit_model(edges, epochs=1).predict(khop.read(other))


def test_edges_with_only_unknown_ids_are_rejected():
    other = RATINGS.with_columns(pl.col("user_id", "item_id") + "'")
    with pytest.raises(khop.DataError, match="another graph"):
        fit_model(RATINGS, epochs=1).predict(khop.read(other))


@pytest.mark.parametrize(
    ("column", "rating_scale", "are_users_unseen"),
    [("rating", 1, True), ("rating", 1, False), ("score", 0.5, True)],
)
def test_low_ratings_lower_the_scores_of_a_genre(column, rating_scale, are_users_unseen):
    extra_rows = [make_user_ratings("fan", "horror", 10), make_user_ratings("critic", "horror", 1)]
    edges = pl.concat([RATINGS, *extra_rows]).select(
        "user_id", "item_id", (pl.col("rating") * rating_scale).alias(column)
    )
    model = fit_model(edges[: len(RATINGS)] if are_users_unseen else edges, weight=column)
    top_k = model.predict(khop.read(edges), pl.DataFrame({"user_id": ["fan", "critic"]}), top=9)
    assert count_recommended(top_k, "fan", "horror") >= 8
    assert count_recommended(top_k, "critic", "horror") == 0
    assert any("dislike" in note for note in model.notes_)
    all_candidates = model.predict(khop.read(edges), top=1000)
    assert all_candidates.join(edges, on=["user_id", "item_id"]).is_empty()


@pytest.mark.parametrize("column", ["quantity", "num_ratings", "w"])
def test_small_counts_are_not_treated_as_negative_feedback(column):
    counts = np.random.default_rng(0).geometric(0.5, len(RATINGS)).clip(max=5)
    edges = RATINGS.select("user_id", "item_id", pl.Series(column, counts))
    model = fit_model(edges, weight=column, epochs=1)
    assert sum(model.metrics_["rows"].values()) == len(edges)


@pytest.mark.parametrize("as_duplicate_rows", [False, True])
def test_large_weights_and_repeated_rows_raise_scores(as_duplicate_rows):
    extra_rows = [
        make_user_ratings(user, genre, 10 if genre == user else 1, film_count=5)
        for user in GENRES[:2]
        for genre in GENRES[:2]
    ]
    edges = pl.concat([RATINGS, *extra_rows]).select("user_id", "item_id", plays="rating")
    if as_duplicate_rows:
        edges = edges[np.arange(len(edges)).repeat(edges["plays"])].drop("plays")
    model = fit_model(
        edges.filter(pl.col("user_id").str.starts_with("u")),
        weight=None if as_duplicate_rows else "plays",
    )
    top_k = model.predict(khop.read(edges), pl.DataFrame({"user_id": GENRES[:2]}), top=9)
    assert all(count_recommended(top_k, genre, genre) >= 7 for genre in GENRES[:2])
