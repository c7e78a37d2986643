"""Device selection, and context managers that change torch's global settings temporarily."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from deap_nets.errors import InputError, build_unknown_name_error


def find_device(name: str | None) -> torch.device:
    """Return the device `name`, or the CPU for None. Raise `InputError` if it is unavailable."""
    device_type, _, index = (name or "cpu").partition(":")
    device_counts = {
        "cpu": lambda: 1,
        "cuda": torch.cuda.device_count,
        "mps": torch.mps.device_count,
    }
    if device_type not in device_counts or not (index or "0").isdigit():
        raise build_unknown_name_error("device", name, device_counts)
    if int(index or 0) >= device_counts[device_type]():
        raise InputError(f"torch finds no device {name} on this machine. Use device cpu.")
    return torch.device(name or "cpu")


@contextmanager
def seed_torch_temporarily(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for the block."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def use_exact_cudnn(device: torch.device, enabled: bool = True) -> Iterator[None]:
    """Make cuDNN deterministic for the block, and make it compute in float32 instead of TF32."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    flags = {"enabled": enabled and cudnn.enabled, "benchmark": False, "deterministic": True}
    with ExitStack() as exit_stack:
        for name, value in flags.items():
            exit_stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        # Setting a precision ends its inheritance from cudnn, so only set those that differ.
        for backend in (cudnn, cudnn.conv, cudnn.rnn):
            if backend.fp32_precision != "ieee":
                exit_stack.callback(_restore_precision, backend, backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


def _restore_precision(backend: Any, precision: str) -> None:
    """Restore by inheritance if possible. torch does not report whether a value was inherited."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


@contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Limit torch to `count` threads for the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
