"""A frozen backbone below the evolving head, and the features that it computes once."""

from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

from torch import nn

from deap_nets.config import Config
from deap_nets.data.dataset import Dataset
from deap_nets.data.loading import load_data
from deap_nets.data.transforms import Pixels, Unchanged
from deap_nets.forward.tiling import run_module
from deap_nets.models.backbones import LOCALLY_PRETRAINED, build_backbone
from deap_nets.models.extraction import extract_features
from deap_nets.models.hub import HubEncoder
from deap_nets.models.named import resolve_model
from deap_nets.problems.supervised.matching import reshape_inputs
from deap_nets.system.devices import find_device


class Parts(NamedTuple):
    """A network in two parts. The backbone reads `data`, and the head reads `features`."""

    head: nn.Module
    backbone: nn.Module | None
    data: Dataset
    features: Dataset
    seconds: dict[str, float]


def build_parts(model: nn.Module | str, data: Dataset, config: Config, progress: bool) -> Parts:
    """Prepare the backbone that `config` names, and build the head if it is given by name."""
    data = _reshape_to_images(data)
    backbone, seconds = build_backbone(data, config, find_device(config.device), progress)
    if isinstance(backbone, HubEncoder):
        data = _reload_at_size(data, backbone.size)
    evolving_layers = []
    if config.backbone in LOCALLY_PRETRAINED:
        layers = [*backbone.children(), nn.Flatten()]
        frozen_count = -2 if config.last_block else len(layers)
        backbone, evolving_layers = nn.Sequential(*layers[:frozen_count]), layers[frozen_count:]
    parts = attach_head(nn.Identity(), backbone, data, config, progress)
    head_inputs = run_module(nn.Sequential(*evolving_layers), parts.features.train.x[:1])
    # The paper's "cnn" is this backbone with a linear head.
    model = "linear" if model == "cnn" and head_inputs.ndim == 2 else model
    head = resolve_model(model, parts.features, config, tuple(head_inputs.shape[1:]))
    return parts._replace(
        head=nn.Sequential(*evolving_layers, head) if evolving_layers else head,
        seconds=parts.seconds | {"pretrain_seconds": seconds},
    )


def attach_head(
    head: nn.Module, backbone: nn.Module | None, data: Dataset, config: Config, progress: bool
) -> Parts:
    """Return the parts, with the features that a finished backbone computes for the data."""
    if backbone is None:
        return Parts(head, None, data, data, {})
    data, device = _reshape_to_images(data), find_device(config.device)
    extracted = [
        extract_features(backbone, split.x, device=device, progress=progress)
        for split in data.splits.values()
    ]
    features = data.with_inputs(x for x, _ in extracted)
    features.transform = Unchanged(shape=features.shape)
    seconds = {"feature_seconds": sum(seconds for _, seconds in extracted)}
    return Parts(head, backbone, data, features, seconds)


def join_parts(backbone: nn.Module | None, head: nn.Module) -> nn.Module:
    """Return the whole network, from input to output."""
    if backbone is None:
        return head
    return nn.Sequential(OrderedDict(backbone=backbone, head=head)).eval()


def _reshape_to_images(data: Dataset) -> Dataset:
    return (
        reshape_inputs(data, data.transform.image) if isinstance(data.transform, Pixels) else data
    )


def _reload_at_size(data: Dataset, size: int) -> Dataset:
    """Read a directory of photos again at the backbone's size, unless the user chose a size."""
    path = Path(data.source["source"] if data.source else "")  # a data set's name is not absolute
    if data.source and "image_size" not in data.source and path.is_absolute() and path.is_dir():
        return load_data(**data.source, image_size=size)
    return data
