import numpy as np
import pytest
from sklearn import metrics as sk

from khop.metrics.ranking import compute_ranking_metrics, compute_roc_auc
from khop.metrics.supervised import (
    compute_bootstrap_interval,
    get_metric_functions,
    predict_multilabel,
)


def compute_metrics(task, prior, y_true, y_pred):
    return {
        name: metric(y_true, y_pred) for name, metric in get_metric_functions(task, prior).items()
    }


@pytest.mark.parametrize("prior", [[0.8, 0.2], [0.2, 0.8], [0.5, 0.3, 0.2]])
def test_classification_metrics_match_scikit_learn(prior):
    rng = np.random.default_rng(0)
    labels = rng.choice(len(prior), 200, p=prior)
    y_true = np.eye(len(prior))[labels]
    y_pred = y_true + rng.integers(1, 4, y_true.shape)  # This creates many tied scores.
    y_pred /= y_pred.sum(1, keepdims=True)
    positive_columns = np.argmin(prior) if len(prior) == 2 else slice(None)
    assert compute_metrics("classify", prior, y_true, y_pred) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(labels, y_pred.argmax(1)),
            "macro_f1": sk.f1_score(labels, y_pred.argmax(1), average="macro"),
            "roc_auc": sk.roc_auc_score(y_true[:, positive_columns], y_pred[:, positive_columns]),
            "average_precision": sk.average_precision_score(
                y_true[:, positive_columns], y_pred[:, positive_columns]
            ),
            "log_loss": sk.log_loss(labels, y_pred),
        }
    )


def test_multilabel_and_regression_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    y_true, y_pred = (rng.random((100, 4)) < 0.3).astype(float), rng.random((100, 4))
    assert compute_metrics("multilabel", [0.3] * 4, y_true, y_pred) == pytest.approx(
        {
            "average_precision": sk.average_precision_score(y_true, y_pred),
            "roc_auc": sk.roc_auc_score(y_true, y_pred),
            "micro_f1": sk.f1_score(y_true, predict_multilabel(y_pred), average="micro"),
            "macro_f1": sk.f1_score(y_true, predict_multilabel(y_pred), average="macro"),
            "log_loss": sk.log_loss(y_true.ravel(), y_pred.ravel()),
        }
    )
    y_true, y_pred = rng.normal(size=(2, 100, 1))
    assert compute_metrics("regress", [0.0], y_true, y_pred) == pytest.approx(
        {
            "rmse": sk.root_mean_squared_error(y_true, y_pred),
            "mae": sk.mean_absolute_error(y_true, y_pred),
            "r2": sk.r2_score(y_true, y_pred),
        }
    )


def test_link_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    y_true, y_score = rng.random((30, 50)) < 0.1, rng.random((30, 50))
    y_true[:, 0] = True
    query_ids, candidates = y_true.nonzero()
    is_higher = y_score[query_ids] > y_score[query_ids, candidates, None]
    filtered_ranks = 1 + (is_higher & ~y_true[query_ids]).sum(1)
    actual = compute_ranking_metrics(filtered_ranks, query_ids)
    for k in 10, 20:
        assert actual[f"ndcg@{k}"] == pytest.approx(sk.ndcg_score(y_true, y_score, k=k))
    y_score = y_score.round(1)  # This creates many tied scores.
    expected = sk.roc_auc_score(y_true.ravel(), y_score.ravel())
    assert compute_roc_auc(y_score[y_true], y_score[~y_true]) == pytest.approx(expected)


def test_bootstrap_interval_matches_the_binomial_confidence_interval():
    y_true = np.eye(2)[np.zeros(1000, int)]
    y_pred = np.eye(2)[(np.arange(1000) < 200).astype(int)]
    metrics = get_metric_functions("classify", [0.5, 0.5])
    half_width = 1.96 * (0.8 * 0.2 / 1000) ** 0.5
    bounds = compute_bootstrap_interval(metrics["accuracy"], y_true, y_pred, seed=0)
    assert bounds == pytest.approx([0.8 - half_width, 0.8 + half_width], abs=0.006)
    assert compute_bootstrap_interval(metrics["roc_auc"], y_true, y_pred, seed=0) == []


def test_m_out_of_n_bootstrap_matches_the_full_bootstrap(monkeypatch):
    y_true, y_pred = np.random.default_rng(0).normal(size=(2, 8000, 1))
    mae = get_metric_functions("regress", [])["mae"]
    expected = compute_bootstrap_interval(mae, y_true, y_pred, 0)
    monkeypatch.setattr("khop.metrics.supervised.MAX_RESAMPLE_SIZE", 500)
    assert compute_bootstrap_interval(mae, y_true, y_pred, 0) == pytest.approx(
        expected, abs=np.ptp(expected) / 6
    )
