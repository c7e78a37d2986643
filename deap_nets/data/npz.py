"""NumPy archives, read without pickle and only once they are known to fit in memory."""

import zipfile
import zlib
from math import prod
from pathlib import Path

import numpy as np

from deap_nets.data.arrays import Array
from deap_nets.errors import InputError
from deap_nets.system.memory import require_memory

SUFFIXES = (".npz", ".npy")
_SPLIT_NAMES = {"": "train", "val": "validation", "valid": "validation"}


def read_splits(path: Path) -> tuple[dict[str, tuple[Array, Array]], list[str] | None]:
    """Return the `(x, y)` of each split in the archive, and its `class_names` if it has them."""
    arrays = read_arrays(path)
    splits = {}
    for name, x in arrays.items():
        if name.partition("_")[0] == "x" and f"y{name[1:]}" in arrays:
            splits[_SPLIT_NAMES.get(name[2:], name[2:])] = x, arrays[f"y{name[1:]}"]
    if "train" not in splits or not splits.keys() <= {"train", "validation", "test"}:
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. Expected an .npz with x and y, or "
            "with x_train and y_train and optionally the same for validation and test."
        )
    names = arrays.get("class_names")
    return splits, None if names is None else names.astype(str).tolist()


def read_inputs(path: Path) -> Array:
    """Return the rows to predict for: the only array, else `x`, else `x_test`."""
    arrays = read_arrays(path)
    for name in list(arrays) if len(arrays) == 1 else ["x", "x_test"]:
        if name in arrays:
            return arrays[name]
    raise InputError(f"{path} holds {', '.join(arrays)}. Expected one array, x or x_test.")


def read_arrays(path: Path) -> dict[str, Array]:
    """Return each array by its name in lower case."""
    try:
        if path.suffix.lower() == ".npy":
            return {"x": np.load(path, mmap_mode="r")}
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            byte_count = sum(_estimate_member_bytes(archive, member) for member in members)
            require_memory(byte_count, f"Unpacking {path}", "Use fewer rows.")
            return {
                member.removesuffix(".npy").lower(): np.lib.format.read_array(archive.open(member))
                for member in members
            }
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, is not a NumPy file, or holds Python objects ({error}). "
            "Save numbers or strings with numpy.savez."
        ) from error


def _estimate_member_bytes(archive: zipfile.ZipFile, member: str) -> int:
    """Read the array's size from its header, and count its float32 copy too."""
    with archive.open(member) as file:
        read_header = np.lib.format.read_array_header_2_0
        if np.lib.format.read_magic(file) == (1, 0):
            read_header = np.lib.format.read_array_header_1_0
        shape, _, dtype = read_header(file)
    return prod(shape) * (dtype.itemsize + (0 if dtype == np.float32 else 4))
