"""The report contents that `fit` collects. They are not saved in the model file."""

from dataclasses import dataclass, field

from khop.model_selection.successive_halving import Trial
from khop.report.sections import Section, Series

MAX_CURVE_POINTS = 200
LEGEND_OPTIONS = ("residual", "feed_forward", "label_inputs", "smoothing")


@dataclass
class ReportData:
    description: list[str] = field(default_factory=list)
    curves: list[Series] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)


def to_learning_curve(trial: Trial) -> Series:
    config, points = trial.config, trial.trainer.learning_curve
    points = points[:: 1 + len(points) // MAX_CURVE_POINTS]
    size = [f"{config.depth} × {config.hidden}"] if "hidden" in config else []
    options = [name.replace("_", " ") for name in LEGEND_OPTIONS if getattr(config, name)]
    epochs, scores = zip(*points, strict=True) if points else ((), ())
    return Series(", ".join([config.model, *size, *options]), epochs, scores, "line")
