"""Helpers that several test files use."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

FIXTURES = Path(__file__).parent / "fixtures"
GPUS = [
    device_type for device_type in ("cuda", "mps") if getattr(torch, device_type).is_available()
]
# Every algorithm, in a small configuration with minibatches.
ALGORITHM_OPTIONS = {
    "ga": {"algorithm": "ga"},
    "units": {"algorithm": "units"},
    "generational": {"algorithm": "generational", "parents": "roulette"},
    "steady-state": {"algorithm": "steady-state", "bounds": (-1, 1)},
    "gray": {"encoding": "gray", "bounds": (-1, 1)},
    "ring": {"algorithm": "islands", "islands": 2, "meet_every": 3},
    "champions": {"algorithm": "islands", "islands": 3, "meet_every": 3, "meet": "champions"},
    "memetic": {"algorithm": "memetic", "refine_batch_size": 16},
    "baldwin": {"algorithm": "memetic", "write_back": False},
    "nsga2": {"algorithm": "nsga2"},
    "nsga2-lamarck": {"algorithm": "nsga2", "steps": 2},
    "pso": {"algorithm": "pso", "bounds": (-2, 2)},
    "es": {"algorithm": "es"},
    "ars": {"algorithm": "ars"},
    "cma": {"algorithm": "cma"},
    "adam": {"algorithm": "adam", "lr": 0.01},
}


def get_small_options(name, **changes):
    size = {} if name == "adam" else {"population": 8}
    return {"generations": 10, "batch_size": 32, **size, **ALGORITHM_OPTIONS[name], **changes}


def mark_slow(values, quick):
    """Return parameter values, of which `make test` runs those in `quick`."""
    return [pytest.param(each, marks=[pytest.mark.slow] * (each not in quick)) for each in values]


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def drop_seconds(logbook):
    return [{name: row[name] for name in row if name != "seconds"} for row in logbook]


def assert_same_run(a, b):
    assert torch.equal(weights(a.model), weights(b.model))
    np.testing.assert_equal(
        drop_seconds(a.logbook), drop_seconds(b.logbook)
    )  # where NaN equals NaN


@torch.no_grad()
def compute_plain_loss(model, split):
    return F.cross_entropy(model(split[0].clone()), split[1]).item()


def write_image_directory(directory, per_class=8, classes=("red", "blue")):
    rng = np.random.default_rng(0)
    for name in classes:
        (directory / name).mkdir(parents=True)
        for number in range(per_class):
            size = (20 + 3 * number, 30)
            noise = Image.fromarray(rng.integers(0, 255, (size[1], size[0], 3), np.uint8))
            Image.blend(Image.new("RGB", size, name), noise, 0.3).save(
                directory / name / f"{number}.png"
            )
    return directory


class OwnNet(nn.Module):
    """A model with custom code, which a run directory cannot rebuild."""

    def __init__(self, inputs=64, outputs=10):
        super().__init__()
        self.hidden, self.out = nn.Linear(inputs, 8), nn.Linear(8, outputs)

    def forward(self, x):
        return self.out(torch.tanh(self.hidden(x)))
