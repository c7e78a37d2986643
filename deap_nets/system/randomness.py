"""The global random generators, from which DEAP, torch's layers and users' operators all draw."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

# Runs in different threads share the generators, so each holds this lock during a generation.
GLOBAL_RNG_LOCK = threading.RLock()
_active_run_count = 0
_states_before_runs: GeneratorStates | None = None


class GeneratorStates(NamedTuple):
    """A snapshot of Python's, NumPy's and torch's global generators."""

    python: Any
    numpy: Any
    torch: Any

    @classmethod
    def capture(cls) -> GeneratorStates:
        """Return the current states."""
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state())

    def restore(self) -> None:
        """Set the generators to these states."""
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)

    def have_changed(self) -> bool:
        """Tell whether any generator has been used since the snapshot."""
        current = self.capture()
        return not (
            current.python == self.python
            and np.array_equal(np.hstack(current.numpy[1:]), np.hstack(self.numpy[1:]))
            and torch.equal(current.torch, self.torch)
        )


def seed_all(seed: int) -> None:
    """Seed Python's, NumPy's and torch's generators."""
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


@contextmanager
def preserve_generators() -> Iterator[Callable[[], bool]]:
    """Restore the generators after the block. Yields a function that tells if they were used."""
    states = GeneratorStates.capture()
    try:
        yield states.have_changed
    finally:
        states.restore()


@contextmanager
def seed_device(device: torch.device, seed: int) -> Iterator[None]:
    """Seed a GPU's generator inside the block. On the CPU it does nothing."""
    if device.type != "cuda":
        yield
        return
    with torch.random.fork_rng([device]), torch.cuda.device(device):
        torch.cuda.manual_seed(seed)
        yield


@contextmanager
def share_global_generators() -> Iterator[None]:
    """Restore the generators once no thread is inside such a block any more."""
    global _active_run_count, _states_before_runs
    with GLOBAL_RNG_LOCK:
        if not _active_run_count:
            _states_before_runs = GeneratorStates.capture()
        _active_run_count += 1
    try:
        yield
    finally:
        with GLOBAL_RNG_LOCK:
            _active_run_count -= 1
            if not _active_run_count and _states_before_runs:
                _states_before_runs.restore()
