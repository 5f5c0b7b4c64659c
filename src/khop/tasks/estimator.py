"""The base class of all estimators: scikit-learn's conventions, and the run directory."""

import json
import math
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import polars as pl
import torch

from khop.data.dataset import Dataset
from khop.data.loading import load_dataset
from khop.data.schema import Schema
from khop.errors import DataError, KhopError, OptionError
from khop.io.paged_table import PagedTable
from khop.model_selection.ensemble import Ensemble
from khop.model_selection.sampling import MAX_BATCH_SIZE
from khop.nn import LAYERS
from khop.options.tables import ReadOptions
from khop.options.training import ProcessOptions, RunOptions, SamplingOptions
from khop.options.values import check_choice, format_flag, get_overrides, validate_options
from khop.persistence import model_file, outputs
from khop.persistence.checkpoints import open_checkpoint, remove_checkpoints
from khop.report.report_data import ReportData
from khop.report.run_report import format_fit_command, render_run_report
from khop.report.summary import format_summary
from khop.tables import Data
from khop.training.context import Context
from khop.training.devices import select_device
from khop.training.distributed import ProcessGroup, init_process_group
from khop.training.progress import create_logger
from khop.utils.fork_guard import fork_safe
from khop.utils.state import Serializable, State

FITTED_ATTRIBUTES = "metrics_", "predictions_", "embeddings_", "split_", "schema_", "notes_"


@dataclass(frozen=True, kw_only=True)
class FitResult:
    dataset: Dataset
    model: Any
    """An instance of the estimator's MODEL_TYPE."""
    ensemble: Ensemble = field(default_factory=Ensemble)
    metrics: dict[str, Any]
    report: ReportData
    tables: Mapping[str, pl.DataFrame | PagedTable]
    """The tables of the run directory, by file name."""
    split: pl.Series | None = None


class Estimator(RunOptions, ReadOptions):
    """Subclasses also inherit their task's options, whose constructor only stores them."""

    NAME: ClassVar[str]
    COMMAND: ClassVar[str]
    MODEL_TYPE: ClassVar[type[Serializable]]
    """The fitted state other than the schema and the ensemble."""
    MEMBER_TYPES: ClassVar[Mapping[str, type[Serializable]]] = {}
    INPUTS: ClassVar[set[str]] = {"edges", "store"}  # In addition to the node tables.
    EXTRA_MODELS: ClassVar[tuple[str, ...]] = ()
    Y_ERROR_HINT: ClassVar[str] = "This model learns from the edges."

    model: str
    metrics_: dict[str, Any]
    _model: Any
    _tables: Mapping[str, pl.DataFrame | PagedTable] = {}
    _checkpoint_directory: Path | None = None
    _report, _command_line = ReportData(), ""
    _input_paths: tuple[Path, ...] = ()
    __eq__, __hash__ = object.__eq__, object.__hash__  # Equal options do not imply equal models.

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self)}

    def set_params(self, **options: Any) -> Self:
        if unknown := options.keys() - self.get_params():
            raise OptionError(f"{type(self).__name__} has no option {min(unknown)!r}.")
        vars(self).update(options)
        return self

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self._get_changed_params().items())
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _repr_html_(self) -> str:
        lines = [repr(self), "", self.summary()] if self.__sklearn_is_fitted__() else [repr(self)]
        return "<pre>" + escape("\n".join(lines)) + "</pre>"

    def __getstate__(self) -> bytes:
        """Pickle to bytes, as `multiprocessing` would move tensors and invalidate NumPy views."""
        return pickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "metrics_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.base import BaseEstimator  # Only scikit-learn calls this method.

        return BaseEstimator().__sklearn_tags__()

    def summary(self) -> str:
        """Return the metrics of the model and its baselines, and the members of its ensemble."""
        self._check_is_fitted()
        return format_summary(self.metrics_, "Links" if self.NAME == "links" else "Labelled rows")

    def fit(
        self,
        data: Data,
        y: None = None,
        *,
        checkpoint: str | PathLike[str] | None = None,
        resume: bool = False,
    ) -> Self:
        """Fit on the result of `khop.read`. Labels are a column of its tables.

        Args:
            checkpoint: A directory that holds checkpoints until `save`. After an interruption, the
                same fit resumes from there and reaches the same model.
            resume: Raise an error if that directory holds only the checkpoints of other fits.
        """
        self._check_data_type(data)
        if y is not None:
            raise OptionError(f"fit takes no y. {self.Y_ERROR_HINT}")
        for name in FITTED_ATTRIBUTES:  # A failed fit must not leave the previous results.
            vars(self).pop(name, None)
        self._checkpoint_directory = None if checkpoint is None else Path(checkpoint)
        vars(self).update(vars(self._fit_in_process(data, resume)))
        return self

    @fork_safe
    def _fit_in_process(self, data: Data, resume: bool) -> Self:
        with self._open_context(data, is_fit=True) as (options, context):
            options = data.store.apply_stored_options(options) if data.store else options
            options = data.database.apply_stored_options(options) if data.database else options
            result = None
            try:
                result = self._fit_with_checkpoints(data, options, context, resume)
            except torch.OutOfMemoryError:
                can_sample = isinstance(options, SamplingOptions)
                if not can_sample or get_overrides(options, SamplingOptions):
                    raise
            if result is None:  # Outside the handler, whose traceback holds the GPU's tensors.
                context.log("The GPU ran out of memory. Falling back to neighbour sampling.")
                options.set_params(batch_size=MAX_BATCH_SIZE)
                result = self._fit_with_checkpoints(data, options, context, resume=False)
        self.schema_, self.notes_ = result.dataset.schema, result.dataset.notes
        self._model, self._ensemble = result.model, result.ensemble
        self._report, self._tables = result.report, result.tables
        if result.split is not None:
            self.split_ = result.split
        self._input_paths = tuple(path.resolve() for path in data.paths)
        changed = self._get_changed_params()
        changed = {name: x for name, x in self._get_model_options().items() if name in changed}
        self._command_line = format_fit_command(self.COMMAND, repr(self), changed, data)
        self.metrics_ = result.metrics
        return self

    def _fit_with_checkpoints(
        self, data: Data, options: Self, context: Context, resume: bool
    ) -> FitResult:
        context, directory = replace(context, report_lines=[]), self._checkpoint_directory
        if directory:
            run = options._get_model_options() | {"task": self.NAME}
            checkpoints = open_checkpoint(directory, run, data, resume, context)
            context = replace(context, checkpoints=checkpoints)
        with context.checkpoints.handle_signals() if directory else nullcontext():
            return self._fit(data, options, context)

    def _fit(self, data: Data, options: Self, context: Context) -> FitResult:
        raise NotImplementedError

    @fork_safe
    def save(self, folder: str | PathLike[str], *, force: bool = False) -> None:
        """Write a run directory atomically, on rank 0. Only `force` replaces an existing run."""
        self._check_is_fitted()
        if init_process_group().rank:
            return
        report = render_run_report(self.NAME, self.metrics_, self._report, self._command_line)
        files: dict[str, bytes | pl.DataFrame | PagedTable] = {
            **self._tables,
            "report.html": report,
            model_file.FILE_NAME: model_file.serialize(self._to_state()),
            "metrics.json": f"{json.dumps(self.metrics_, indent=2, ensure_ascii=False)}\n".encode(),
        }
        outputs.write_run(Path(folder), files, self._input_paths, force)
        if self._checkpoint_directory:
            remove_checkpoints(self._checkpoint_directory)

    def _to_state(self) -> State:
        return {
            "task": self.NAME,
            "options": self._get_model_options(),
            "metrics": self.metrics_,
            "schema": self.schema_.to_state(),
            "model": self._model.to_state(),
            "ensemble": self._ensemble.to_state(),
        }

    @classmethod
    def _from_state(cls, state: State, path: Path) -> Self:
        estimator = cls(**state["options"])
        estimator.metrics_, estimator.schema_ = state["metrics"], Schema.from_state(state["schema"])
        estimator._model = cls.MODEL_TYPE.from_state(state["model"])
        estimator._ensemble = Ensemble.from_state(state["ensemble"], cls.MEMBER_TYPES)
        estimator._input_paths = (path.resolve(),)  # Saving over that run would lose its tables.
        return estimator

    def _get_changed_params(self) -> dict[str, Any]:
        defaults, params = type(self)().get_params(), self.get_params()
        return {k: v for k, v in params.items() if repr(v) not in (repr(defaults[k]), "[]")}

    def _get_model_options(self) -> dict[str, Any]:
        options = validate_options(self).get_params()
        return {name: options[name] for name in options if not hasattr(ProcessOptions, name)}

    def _check_is_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise KhopError(f"This {type(self).__name__} is not fitted. Call fit first.")

    def _check_data_type(self, data: object) -> None:
        if not isinstance(data, Data):
            call = "khop.read(graphs=...)" if "graphs" in self.INPUTS else "khop.read(edges, nodes)"
            raise DataError(f"data must be the result of {call}, not a {type(data).__name__}.")

    def _collect_table(self, file_name: str) -> pl.DataFrame:
        """Return the output table `file_name`. Raise `AttributeError` if `fit` has not set it."""
        if file_name not in self._tables or not self.__sklearn_is_fitted__():
            raise AttributeError(
                f"This {type(self).__name__} holds no {file_name}: only `fit` computes it, and "
                "`khop.load` does not restore it. Call `predict` or `embed`."
            )
        return PagedTable.from_frame(self._tables[file_name]).collect()

    @contextmanager
    def _open_context(self, data: Data, is_fit: bool = False) -> Iterator[tuple[Self, Context]]:
        """Yield the validated options, and the active context that they specify."""
        self._check_data_type(data)
        if data.database and "database" not in self.INPUTS:
            raise OptionError(
                f"{data.database.name} is a database, which does not apply to {self.NAME}. "
                "Use `khop fit rows`, or give this task its tables."
            )
        if unused := {*data.tables, *["store"] * bool(data.store)} - self.INPUTS:
            raise OptionError(f"{format_flag(min(unused))} does not apply to {self.NAME}. Omit it.")
        options = validate_options(self)
        check_choice("model", options.model, ["auto", *LAYERS, "mlp", *self.EXTRA_MODELS])
        tables = [*data.tables.values(), *data.nodes]
        tables += data.database.tables.values() if data.database else []
        row_count = math.inf if data.store else sum(table.frame.height for table in tables)
        device = select_device(options.device, row_count)
        group = init_process_group() if is_fit else ProcessGroup()  # One rank may predict alone.
        logger = create_logger(self.quiet or group.rank > 0)
        context = Context(device, options.threads, group, logger)
        with context.activate():
            yield options, context

    @contextmanager
    def _open_dataset(
        self, data: Data, allow_memory_map: bool = False
    ) -> Iterator[tuple[Dataset, Context]]:
        """Yield `data`, encoded as the tables of `fit` were, and the active context."""
        self._check_is_fitted()
        with self._open_context(data) as (_, context):
            options = ReadOptions(**get_overrides(self, ReadOptions))
            if data.store and not allow_memory_map:  # The store has already selected the nodes.
                data, options = data.load_into_memory(), replace(options, unknown_nodes="keep")
            dataset = load_dataset(self.schema_, data, options, context.log)
            context.log(*dataset.notes)
            yield dataset, context
