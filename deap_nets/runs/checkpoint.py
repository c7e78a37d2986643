"""A checkpoint as a resumed run reads it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from deap_nets.errors import InputError
from deap_nets.genomes.serialization import Arrays
from deap_nets.runs.directory import CHECKPOINT, METRICS, RunDirectory
from deap_nets.runs.migration import upgrade_format_2_arrays


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The arrays of the algorithm, the codec, the problem and the history, and the counters."""

    arrays: Arrays
    format: int
    generation: int
    # `Run.candidate_count`, under the name that the stored header has.
    evaluations: int
    seconds: float
    # The generation that produced model.safetensors.
    best_generation: int = 0

    @classmethod
    def read(cls, directory: RunDirectory, description: Mapping[str, Any]) -> Self:
        """Read the checkpoint of the run that `description`, its config.json, describes."""
        arrays, counters = directory.read_arrays(CHECKPOINT)
        with suppress(InputError, LookupError, TypeError):  # only a finished run has its metrics
            counters["best_generation"] = int(directory.read_json(METRICS)["best_generation"])
        with directory.reading(CHECKPOINT):
            if counters["format"] == 2:
                arrays = upgrade_format_2_arrays(arrays, description, counters["evaluations"])
            return cls(arrays=arrays, **counters)
