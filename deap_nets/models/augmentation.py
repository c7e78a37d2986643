"""Augmentations that change a whole batch of images in a few tensor calls."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

LUMA = (0.299, 0.587, 0.114)


def apply_paper_augmentation(images: Tensor, generator: Generator) -> Tensor:
    """Flip along each axis with probability 0.5, and convert to grey with probability 0.3."""
    images = _select_randomly(0.5, images.flip(3), images, generator)
    images = _select_randomly(0.5, images.flip(2), images, generator)
    if images.shape[1] != len(LUMA):
        return images
    grey = (images * images.new_tensor(LUMA)[:, None, None]).sum(dim=1, keepdim=True)
    return _select_randomly(0.3, grey, images, generator)


def apply_shift_augmentation(images: Tensor, generator: Generator) -> Tensor:
    """Mirror with probability 0.5, and translate by up to a tenth of the side."""
    images = _select_randomly(0.5, images.flip(3), images, generator)
    return translate_randomly(images, generator)


def translate_randomly(images: Tensor, generator: Generator) -> Tensor:
    """Translate each image by up to a tenth of the side."""
    count, _, height, width = images.shape
    max_shift = min(height, width) // 10
    windows = (
        F.pad(images, [max_shift] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
    )
    top, left = torch.randint(2 * max_shift + 1, (2, count), generator=generator)
    return windows[torch.arange(count), :, top, left]


def _select_randomly(
    probability: float, changed: Tensor, images: Tensor, generator: Generator
) -> Tensor:
    is_selected = torch.rand(len(images), 1, 1, 1, generator=generator) < probability
    return torch.where(is_selected.to(images.device), changed, images)


AUGMENTATIONS = {
    "paper": apply_paper_augmentation,
    "shift": apply_shift_augmentation,
    "translate": translate_randomly,
    "none": lambda images, _generator: images,
}
