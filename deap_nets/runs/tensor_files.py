"""Safetensors files that are written atomically, and without a copy of their content in memory."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import safetensors
from torch import Tensor

from deap_nets.system.files import attach_filename_to_errors


def save_atomically(path: Path, save_file: Callable[[Path], None]) -> None:
    """Replace `path` with the file that `save_file` writes, completely or not at all.

    Raises:
        OSError: The file cannot be written, for example because the disk is full.
    """
    # safetensors uses temporary files with random names. A fixed directory collects those that a
    # killed process leaves, and the next call removes them.
    scratch_directory = path.with_name(f".{path.name}.writing")
    scratch = scratch_directory / path.name
    try:
        with attach_filename_to_errors(path):
            scratch_directory.mkdir(exist_ok=True)
            scratch.touch()
            default_mode = scratch.stat().st_mode
            save_file(scratch)
            scratch.chmod(default_mode)
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except safetensors.SafetensorError as error:
        if match := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise
    finally:
        shutil.rmtree(scratch_directory, ignore_errors=True)


def save_state_dict(path: Path, state: Mapping[str, Tensor]) -> None:
    """Write tensors atomically. A tied weight is stored under each name, for `load_state_dict`."""
    # `safetensors.torch.save_file` refuses tensors that share memory, and would need copies.
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    specifications = {
        name: safetensors.TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=list(tensor.shape),
            data_ptr=tensor.data_ptr(),
            data_len=tensor.nbytes,
        )
        for name, tensor in tensors.items()
    }
    save_atomically(path, partial(safetensors.serialize_file, specifications))
