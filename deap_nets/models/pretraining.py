"""SGD pre-training that is cached, and that continues from its last whole epoch."""

import time

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn

from deap_nets.data.dataset import compute_digest
from deap_nets.errors import InputError
from deap_nets.models.augmentation import AUGMENTATIONS
from deap_nets.system.devices import use_exact_cudnn
from deap_nets.system.files import get_cache_directory, write_atomically
from deap_nets.system.progress import create_progress_bar

BATCH_SIZE = 128
PEAK_LEARNING_RATE = 0.05
WARM_UP_FRACTION = 0.2
MOMENTUM = 0.9
WEIGHT_DECAY = 1e-3


def pretrain(
    model: nn.Module,
    x: Tensor,
    y: Tensor | None,
    *,
    epochs: int,
    augmentation: str,
    device: torch.device,
    progress: bool = False,
) -> float:
    """Train `model` in place to predict `y`, or without it to reconstruct `x`.

    Returns the seconds spent on all epochs, cached ones included.
    """
    hyperparameters = (
        epochs,
        augmentation,
        BATCH_SIZE,
        PEAK_LEARNING_RATE,
        WARM_UP_FRACTION,
        MOMENTUM,
        WEIGHT_DECAY,
    )
    key = compute_digest(
        [x, *([] if y is None else [y]), *model.state_dict().values()], model, hyperparameters
    )
    path = get_cache_directory() / "backbones" / f"{key}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(
        model.parameters(), momentum=MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True
    )
    # Epochs completed and seconds spent. Loading copies into the tensors of `state` in place.
    totals = torch.zeros(2, dtype=torch.float64)
    state = {**model.state_dict(), "tally": totals}
    for name, parameter in model.named_parameters():
        state[f"momentum.{name}"] = torch.zeros_like(parameter)
        optimizer.state[parameter]["momentum_buffer"] = state[f"momentum.{name}"]
    with FileLock(path.with_suffix(".lock")), use_exact_cudnn(device):
        if path.exists():
            # `load_file` memory-maps the file, and Windows cannot replace a mapped file.
            for name, saved in safetensors.torch.load(path.read_bytes()).items():
                state[name].copy_(saved)
        completed_epochs = int(totals[0])
        with create_progress_bar(
            "pre-training", progress, total=epochs, initial=completed_epochs, unit="epoch"
        ) as bar:
            for epoch in range(completed_epochs, epochs):
                started = time.perf_counter()
                _train_epoch(model, optimizer, x, y, epoch, epochs, augmentation)
                totals += torch.tensor([1, time.perf_counter() - started])
                packed = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
                write_atomically(path, safetensors.torch.save(packed))
                bar.update()
    model.eval().to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return float(totals[1])


def compute_row_losses(outputs: Tensor, y: Tensor) -> Tensor:
    """Return each row's loss, for measurements, for columns of 0 and 1, or for class indices."""
    if y.is_floating_point():
        return (outputs - y.view_as(outputs)).square().flatten(1).mean(dim=1)
    if y.ndim == 2:
        return F.binary_cross_entropy_with_logits(outputs, y.float(), reduction="none").mean(dim=1)
    return F.cross_entropy(outputs, y, reduction="none")


def _train_epoch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    x: Tensor,
    y: Tensor | None,
    epoch: int,
    epochs: int,
    augmentation: str,
) -> None:
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(epoch)
    batches = torch.randperm(len(x), generator=generator).tensor_split(-(-len(x) // BATCH_SIZE))
    model.train()
    for step, rows in enumerate(batches):
        elapsed = (epoch + (step + 0.5) / len(batches)) / epochs
        optimizer.param_groups[0]["lr"] = np.interp(
            elapsed, [0, WARM_UP_FRACTION, 1], [0, PEAK_LEARNING_RATE, 0]
        )
        images = AUGMENTATIONS[augmentation](x[rows].to(device), generator)
        outputs = model(images.contiguous(memory_format=torch.channels_last))
        loss = compute_row_losses(outputs, images if y is None else y[rows].to(device)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if not loss.isfinite():
        raise InputError("Pre-training diverged. Scale the images to about -1 to 1.")
