import pytest
import torch

import khop
from khop.persistence import model_file
from khop.training import Trainer
from tests.robustness.datasets import MODELS, fit_model


@pytest.fixture
def inject_nan(monkeypatch):
    """Return a function that makes gradients NaN from `first_step` on, after a finite loss."""

    def patch_trainer(first_step):
        update_parameters = Trainer._update_parameters

        def update_with_nan(self, gradients):
            if self._step_count + 1 >= first_step and self.lr == 0.0123:
                gradients = [gradient * torch.nan for gradient in gradients]
            update_parameters(self, gradients)

        monkeypatch.setattr(Trainer, "_update_parameters", update_with_nan)

    return patch_trainer


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"deepwalk"}))
def test_fit_with_no_finite_state_raises_an_error(inject_nan, name):
    inject_nan(1)
    with pytest.raises(khop.OptionError, match="diverged"):
        fit_model(name, lr=0.0123, epochs=1)


def test_late_divergence_is_reported_and_not_saved(inject_nan, capsys, tmp_path):
    inject_nan(10)
    model, _ = fit_model("nodes", model="gcn", lr=0.0123, epochs=10, quiet=False)
    assert "diverged by epoch 10, so one gcn network keeps its weights of epoch 5" in (
        capsys.readouterr().err
    )
    model.save(tmp_path)
    weights = model_file.read_state(tmp_path)["ensemble"][0]["model"]["weights"]
    assert all(weight.isfinite().all() for weight in weights.values())
    assert "diverged" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("name", MODELS)
def test_maximum_learning_rate_gives_no_nan_or_raises_an_error(name):
    try:
        model, tables = fit_model(name, lr=999)
    except khop.OptionError as error:
        assert "diverged" in str(error)
    else:
        assert "NaN" not in str(model.predict(khop.read(**tables)).rows()).replace("nan", "NaN")
