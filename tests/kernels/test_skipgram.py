import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

from khop.kernels.cpu.skipgram import MAX_WINDOW_SIZE, SkipGram
from khop.options.embeddings import EmbedOptions
from khop.options.values import validate_options

NUM_NODES = 400


def build_model(width, window_size):
    skipgram = SkipGram(np.zeros((NUM_NODES, width), np.float32), window_size)
    skipgram.table[:] = np.random.default_rng(0).normal(size=skipgram.table.shape) / width**0.25
    return skipgram


@pytest.mark.parametrize("width", [1, 16, 67, 150])
def test_a_step_equals_gradient_descent_in_float64(width):
    """With `window_size=1`, each window is one deterministic SGD step with fixed contexts."""
    walks = np.array([[0, 1, 2, 3, 4], [5, 2, 6, -1, -1], [7, -1, -1, -1, -1]])
    negatives = np.arange(10, 55).reshape(3, 5, 3)
    negatives[0, 1, 0] = 1  # The center node itself, which is skipped.
    skipgram, learning_rate = build_model(width, 1), 0.1
    initial = torch.tensor(skipgram.table).double()
    expected = initial.clone()
    for walk, walk_negatives in zip(walks, negatives, strict=True):
        walk = walk[walk >= 0]
        walk_vectors = initial[walk].clone()
        for position, center in enumerate(walk):
            rows = NUM_NODES + np.array(
                [center, *walk_negatives[position][walk_negatives[position] != center]]
            )
            neighbors = [other for other in (position - 1, position + 1) if 0 <= other < len(walk)]
            vectors, contexts = (
                walk_vectors[neighbors].requires_grad_(),
                initial[rows].requires_grad_(),
            )
            signs = torch.tensor([1.0] + [-1.0] * (len(rows) - 1))
            logsigmoid(vectors @ contexts.T * signs).sum().backward()
            walk_vectors[neighbors] += learning_rate * vectors.grad
            expected[rows] += learning_rate * contexts.grad
        expected[walk] += walk_vectors - initial[walk]
    skipgram.train_step(walks, negatives, learning_rate, seed=0)
    assert_close(torch.from_numpy(skipgram.table), expected.float())


def test_results_do_not_depend_on_the_thread_count():
    generator, previous_num_threads, tables = (
        np.random.default_rng(0),
        torch.get_num_threads(),
        set(),
    )
    walks, negatives = (
        generator.integers(NUM_NODES, size=(9, 80)),
        generator.integers(NUM_NODES, size=(9, 80, 5)),
    )
    for num_threads in 1, 2, 5:
        torch.set_num_threads(num_threads)
        skipgram = build_model(20, MAX_WINDOW_SIZE)
        skipgram.train_step(walks, negatives, 0.025, seed=1)
        tables.add(skipgram.table.tobytes())
    torch.set_num_threads(previous_num_threads)
    assert len(tables) == 1


def test_options_reject_a_window_above_the_kernel_limit():
    assert validate_options(EmbedOptions(window=MAX_WINDOW_SIZE)).window == MAX_WINDOW_SIZE
    with pytest.raises(ValueError, match="--window"):
        validate_options(EmbedOptions(window=MAX_WINDOW_SIZE + 1))
