"""The data sets that are known by name."""

import sys
from contextlib import redirect_stdout
from http.client import HTTPException
from math import prod
from pathlib import Path

import numpy as np

from deap_nets.data.arrays import Array
from deap_nets.data.transforms import Pixels
from deap_nets.errors import DeapNetsError, InputError
from deap_nets.system.files import get_cache_directory

# Name: torchvision's class, the subdirectory that it reads, and the validation fraction.
_TORCHVISION = {
    "mnist": ("MNIST", "MNIST/raw", 0.1),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw", 0.1),
    "cifar10": ("CIFAR10", "", 0.2),
}
NAMES = ("digits", *_TORCHVISION)
VALIDATION_FRACTIONS = {name: fraction for name, (_, _, fraction) in _TORCHVISION.items()}


def read_digits() -> tuple[Array, Array, Pixels]:
    """Return scikit-learn's 8 x 8 digits, as flat rows."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return x, y, Pixels(shape=(64,), image=(1, 8, 8), brightest=16, crops=False)


def read_torchvision(name: str) -> tuple[dict[str, tuple[Array, Array]], list[str]]:
    """Return the official splits and the class names, downloading them if they are not cached."""
    from torchvision import datasets

    class_name, subdirectory, _ = _TORCHVISION[name]
    for path in (
        sorted((get_cache_directory() / subdirectory).glob("*-idx?-ubyte")) if subdirectory else ()
    ):
        _require_complete_idx_file(path)
    splits = {}
    for split in ("train", "test"):
        try:
            with redirect_stdout(sys.stderr):
                part = getattr(datasets, class_name)(
                    get_cache_directory(), train=split == "train", download=True
                )
        except (OSError, RuntimeError, HTTPException) as error:
            raise DeapNetsError(
                f"The download of {name} failed: {str(error).splitlines()[0]}\n"
                f"Check the connection, or put its official files, unpacked, in "
                f"{get_cache_directory() / subdirectory}. DEAP_NETS_DATA chooses another directory."
            ) from error
        splits[split] = np.asarray(part.data), np.asarray(part.targets)
    return splits, part.classes


def _require_complete_idx_file(path: Path) -> None:
    """Compare an IDX file's size with the shape in its header. torchvision only looks for it."""
    header_bytes = 16 if "idx3" in path.name else 8
    with path.open("rb") as file:
        shape = np.frombuffer(file.read(header_bytes).ljust(header_bytes, b"\0"), ">u4")[1:]
    if path.stat().st_size != header_bytes + prod(shape.tolist()):
        raise InputError(f"{path} is truncated or corrupt. Delete it, and it is downloaded again.")
