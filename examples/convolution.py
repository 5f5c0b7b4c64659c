"""A convolution is a relational layer on a grid, whose relations are the kernel's offsets."""

import torch
from torch import Tensor

import khop


def convert_convolution_weights(convolution: dict[str, Tensor]) -> dict[str, Tensor]:
    """Map the kernel's centre to the root weight, and each other offset to one relation."""
    offset_weights = convolution["weight"].flatten(2).permute(2, 1, 0)  # [offsets, in, out]
    centre = len(offset_weights) // 2
    return {
        "weight": torch.cat([offset_weights[:centre], offset_weights[centre + 1 :]]),
        "own.weight": offset_weights[centre].T,
        "own.bias": convolution["bias"],
    }


if __name__ == "__main__":
    convolution = torch.nn.Conv2d(3, 16, kernel_size=3, padding="same")
    layer = khop.nn.Relational(3, 16, relations=8)
    layer.load_state_dict(convert_convolution_weights(convolution.state_dict()))

    image = torch.randn(3, 24, 32)
    pixels = image.flatten(1).T  # One row for each node.
    actual = layer(khop.grid(24, 32), pixels).T.reshape(16, 24, 32)

    torch.testing.assert_close(actual, convolution(image))
    print("Relational on a grid equals Conv2d.")
