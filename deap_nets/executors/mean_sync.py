"""Keeps a copy of the distribution's mean on each worker, so that jobs need not contain it."""

import hashlib
import io
import pickle
from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle
import numpy as np
import torch

from deap_nets.executors.base import Mean
from deap_nets.system.devices import limit_torch_threads


@dataclass(frozen=True, eq=False)
class MeanMessage:
    """What a worker needs to reproduce the current mean.

    Attributes:
        digest: The SHA-256 digest of the mean's values.
        update: The arguments of `noise.move_mean` that lead from the previous mean to this one.
        thread_count: The sender's torch threads. The rounding of an update can depend on them.
        device: The mean's device if it is a tensor, or None if it is an array.
        values: The mean itself, for a worker that could not reproduce it.
    """

    digest: bytes
    update: tuple[Any, ...] | None
    thread_count: int
    device: torch.device | None
    values: np.ndarray | None = None

    @classmethod
    def from_mean(cls, mean: Mean, update: tuple[Any, ...] | None) -> Self:
        """Return the message for `mean`, without its values."""
        device = mean.device if isinstance(mean, torch.Tensor) else None
        return cls(_compute_digest(mean), update, torch.get_num_threads(), device)

    def with_values(self, mean: Mean) -> Self:
        """Return a copy that contains the values of `mean`."""
        return replace(self, values=_to_array(mean))


class MeanReplica:
    """A worker's copy of the latest mean."""

    mean: Mean | None = None
    digest = b""

    def synchronize(self, noise: Any, message: MeanMessage) -> bool:
        """Apply `message`, and return whether the copy now equals the sender's mean."""
        if message.values is not None:
            # torch allocates the copy, because rounding can depend on the memory's alignment.
            tensor = torch.tensor(message.values, device=message.device)
            self.mean = tensor.numpy() if message.device is None else tensor
            self.digest = message.digest
        elif self.digest != message.digest and self.mean is not None and message.update:
            with limit_torch_threads(message.thread_count):
                self.mean = noise.move_mean(self.mean, *message.update)
            self.digest = _compute_digest(self.mean)
        return self.digest == message.digest


def dump_with_references(value: Any, shared_objects: dict[str, Any]) -> bytes:
    """Pickle `value`, replacing each of the `shared_objects` in it by its key."""
    buffer = io.BytesIO()
    _ReferencePickler(buffer, shared_objects).dump(value)
    return buffer.getvalue()


def load_with_references(payload: bytes, shared_objects: dict[str, Any]) -> Any:
    """Invert `dump_with_references`, using the receiver's `shared_objects`."""
    return _ReferenceUnpickler(payload, shared_objects).load()


class _ReferencePickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, shared_objects: dict[str, Any]) -> None:
        super().__init__(file)
        self.keys = {id(value): key for key, value in shared_objects.items() if value is not None}

    def persistent_id(self, value: Any) -> str | None:
        return self.keys.get(id(value))


class _ReferenceUnpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, shared_objects: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(payload))
        self.shared_objects = shared_objects

    def persistent_load(self, key: str) -> Any:
        return self.shared_objects[key]


def _to_array(mean: Mean) -> np.ndarray:
    return mean.numpy(force=True) if isinstance(mean, torch.Tensor) else mean


def _compute_digest(mean: Mean) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(_to_array(mean)).data).digest()
