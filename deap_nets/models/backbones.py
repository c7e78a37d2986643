"""A backbone is a frozen module with its preprocessing: images in, features out."""

from copy import deepcopy

import torch
from torch import nn

from deap_nets.config import Config
from deap_nets.data.dataset import Dataset
from deap_nets.errors import InputError
from deap_nets.forward.tiling import run_module
from deap_nets.models import convolutional
from deap_nets.models.hub_loading import load_encoder
from deap_nets.models.pretraining import compute_row_losses, pretrain
from deap_nets.system.devices import seed_torch_temporarily

LOCALLY_PRETRAINED = ("cnn", "autoencoder")
DEFAULT_EPOCHS = 8
PILOT_ROW_COUNT = 1024


def build_backbone(
    data: Dataset, config: Config, device: torch.device, progress: bool
) -> tuple[nn.Module, float]:
    """Return the backbone that the options name, and the seconds that pre-training it took."""
    choice = config.backbone
    if isinstance(choice, nn.Module):
        return deepcopy(choice).eval(), 0.0
    # The run's seed is not used, so that runs with different seeds share one backbone.
    with seed_torch_temporarily(0):
        if choice not in LOCALLY_PRETRAINED:
            _require_pixels(data)
            return load_encoder(str(choice), config.input_size), 0.0
        if choice == "cnn":
            model = convolutional.build_classifier(data.shape, data.outputs)
        else:
            model = convolutional.build_autoencoder(data.shape)
    epochs, pilot_seconds = config.pretrain_epochs or DEFAULT_EPOCHS, 0.0
    augmentation = config.augmentation or "shift"
    if choice == "cnn" and config.augmentation is None:
        augmentation, pilot_seconds = _choose_augmentation(deepcopy(model), data, epochs, device)
    seconds = pretrain(
        model,
        data.train.x,
        data.train.y if choice == "cnn" else None,
        epochs=epochs,
        augmentation=augmentation,
        device=device,
        progress=progress,
    )
    return model[0], pilot_seconds + seconds


def _choose_augmentation(
    pilot: nn.Module, data: Dataset, epochs: int, device: torch.device
) -> tuple[str, float]:
    """Return the augmentation to use, and the seconds spent on training `pilot` to choose it.

    Mirroring changes the meaning of digits or arrows. It is not used if it raises the validation
    loss of a model that was trained without it by over three standard errors.
    """
    x, y = (tensor[:PILOT_ROW_COUNT] for tensor in data.train)
    seconds = pretrain(pilot, x, y, epochs=epochs, augmentation="translate", device=device)
    x, y = (tensor[:PILOT_ROW_COUNT] for tensor in data.validation)
    original, mirrored = (compute_row_losses(run_module(pilot, v), y) for v in (x, x.flip(3)))
    increases = mirrored - original
    standard_error = increases.std(correction=0) / len(increases) ** 0.5
    return "translate" if increases.mean() > 3 * standard_error else "shift", seconds


def _require_pixels(data: Dataset) -> None:
    low, high = data.train.x.aminmax()
    if len(data.shape) != 3 or data.shape[0] not in (1, 3) or low < -1.001 or high > 1.001:
        raise InputError(
            "A Hugging Face backbone needs images of (1 or 3, height, width) with values from -1 "
            f"to 1; rows have the shape {data.shape} and values from {low:g} to {high:g}."
        )
