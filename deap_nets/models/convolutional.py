"""The CNN of Ghosh and Kalidindi (arXiv 2410.20234), and an auto-encoder on the same blocks."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deap_nets.errors import InputError

CHANNELS = (64, 128, 256)
MIN_UNPADDED_SIZE = 22


def build_feature_blocks(image: tuple[int, ...]) -> nn.Sequential:
    """Return three blocks of 3 x 3 convolution, batch norm, ReLU and pooling.

    The paper uses no padding. Images that are too small for that are padded.
    """
    if len(image) != 3 or min(image[1:]) < 2 ** len(CHANNELS):
        raise InputError(
            "This backbone needs images of (channels, height, width), at least 8 pixels a side; "
            f"rows have the shape {image}."
        )
    padding = int(min(image[1:]) < MIN_UNPADDED_SIZE)
    return nn.Sequential(
        *(
            nn.Sequential(
                nn.Conv2d(input_size, output_size, 3, padding=padding),
                nn.BatchNorm2d(output_size),
                nn.ReLU(inplace=True),
                nn.MaxPool2d(2),
            )
            for input_size, output_size in pairwise((image[0], *CHANNELS))
        )
    )


def build_classifier(image: tuple[int, ...], outputs: int) -> nn.Sequential:
    """Return the paper's network: its blocks, then one linear layer."""
    blocks = build_feature_blocks(image)
    features = blocks.eval()(torch.zeros(1, *image)).numel()
    return nn.Sequential(blocks, nn.Flatten(), nn.Linear(features, outputs))


def build_autoencoder(image: tuple[int, ...]) -> nn.Sequential:
    """Return the paper's blocks, then a decoder that reconstructs the image."""
    decoder: list[nn.Module] = []
    for input_size, output_size in pairwise(CHANNELS[::-1]):
        decoder += [
            nn.ConvTranspose2d(input_size, output_size, 4, 2),
            nn.BatchNorm2d(output_size),
            nn.ReLU(),
        ]
    pixels = nn.ConvTranspose2d(CHANNELS[0], image[0], 4, 2)
    return nn.Sequential(build_feature_blocks(image), *decoder, pixels, Resize(image[1:]))


class Resize(nn.Module):
    """Bilinear resizing as matrix products, whose gradient is deterministic on CUDA too."""

    def __init__(self, size: tuple[int, ...]) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (
            F.interpolate(torch.eye(input_size).to(images)[None], output_size, mode="linear")[0]
            for input_size, output_size in zip(images.shape[2:], self.size, strict=True)
        )
        return rows.T @ images @ columns
