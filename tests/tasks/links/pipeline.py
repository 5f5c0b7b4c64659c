"""Helpers that run the steps of `LinkPredictor.fit` that precede training."""

import khop
from khop.data.loading import fit_link_dataset
from khop.options.links import LinkOptions
from khop.tasks.links.splits import split_links
from khop.tasks.links.task import LinkTask
from khop.training.context import Context


def create_task(*tables, **options):
    options = LinkOptions(**options)
    dataset = fit_link_dataset(khop.read(*tables), options)
    return LinkTask(dataset, options, Context(), split_links(dataset, options.seed))


def create_history(task, split_code):
    """Return the model's input for scoring split `split_code`, built from the earlier splits."""
    return task._create_history(task.split.codes < split_code)


def get_evaluators(task):
    """Return the evaluators that compute the reported metrics, keyed by split code."""
    return task._evaluators
