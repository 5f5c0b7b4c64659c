"""A Transformer encoder layer is attention on the complete graph of its tokens."""

import torch
from torch import Tensor

import khop

PYTORCH_NAMES = {
    "output": "self_attn.out_proj",
    "mlp.first": "linear1",
    "mlp.second": "linear2",
    "first_norm": "norm1",
    "second_norm": "norm2",
}


def convert_encoder_weights(encoder: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the weights for khop. PyTorch concatenates the query, key and value projections."""
    weights = {}
    for parameter in "weight", "bias":
        stacked = encoder[f"self_attn.in_proj_{parameter}"].chunk(3)
        for projection_name, projection in zip(["query", "key", "value"], stacked, strict=True):
            weights[f"attention.{projection_name}.{parameter}"] = projection
        weights |= {
            f"{name}.{parameter}": encoder[f"{pytorch_name}.{parameter}"]
            for name, pytorch_name in PYTORCH_NAMES.items()
        }
    return weights


if __name__ == "__main__":
    encoder = torch.nn.TransformerEncoderLayer(32, nhead=4, dim_feedforward=64, dropout=0.0)
    layer = khop.nn.GraphTransformer(32, 32, heads=4, feed_forward=64)
    layer.load_state_dict(convert_encoder_weights(encoder.state_dict()))

    sentences = [torch.randn(length, 32) for length in (10, 3, 7)]
    actual = layer(khop.complete([10, 3, 7]), torch.cat(sentences))

    torch.testing.assert_close(actual, torch.cat([encoder(tokens) for tokens in sentences]))
    print("GraphTransformer on complete graphs equals TransformerEncoderLayer.")
