import pytest
import torch

from khop.models.heads import EncodedLabels, Head, Heads
from khop.preprocessing.labels import LabelEncoder


@pytest.mark.parametrize(
    ("task", "num_outputs"), [("classify", 3), ("multilabel", 2), ("regress", 1)]
)
def test_batched_loss_is_the_mean_of_the_losses_of_the_heads(task, num_outputs):
    torch.manual_seed(0)
    heads = Heads(
        Head(LabelEncoder(name, task), torch.rand(num_outputs).tolist()) for name in "abc"
    )
    mask = (torch.rand(9, 3) < torch.tensor([0.5, 1, 0])).repeat_interleave(num_outputs, 1).float()
    scores, values = torch.randn(9, 3 * num_outputs), torch.rand(9, 3 * num_outputs) * mask
    losses = [
        Heads([head]).compute_loss(head_scores, EncodedLabels(*labels))
        for head, head_scores, *labels in heads.split(scores, values, mask)
    ]
    actual = heads.compute_loss(scores, EncodedLabels(values, mask))
    torch.testing.assert_close(actual, sum(losses) / 3)
