"""The files of a run. Each is replaced atomically, and none holds a pickle."""

import csv
import io
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy
from torch import nn

from deap_nets.errors import InputError
from deap_nets.genomes.serialization import Arrays
from deap_nets.runs.migration import upgrade_format_1_config
from deap_nets.runs.schema import find_schema_error
from deap_nets.runs.tensor_files import save_atomically, save_state_dict
from deap_nets.system.files import write_atomically
from deap_nets.system.spreadsheets import escape_formula

FORMAT = 3
CONFIG, HISTORY, METRICS = "config.json", "history.csv", "result.json"
MODEL, CHECKPOINT, EXTRAS = "model.safetensors", "checkpoint.safetensors", "result.safetensors"
FRONT, FIGURES, EVALUATIONS = "front.csv", "figures", "evaluations.jsonl"
# While a run is unfinished, frozen parameters of at least this size have their own file.
FROZEN, MIN_FROZEN_BYTES = "frozen.safetensors", 32_000_000
_LOCK = ".lock"
# Present until the config is written, so that a start that was killed can be repeated.
_STARTING = ".starting"


class RunDirectory:
    """Reads and writes one run directory."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @contextmanager
    def lock(self, *, is_new: bool, waits: bool = False) -> Iterator[None]:
        """Exclude other processes inside the block. A new run may not replace any file."""
        is_created_here = not self.path.exists()
        if not is_created_here and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK, blocking=waits)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is writing to {self.path}.") from None
        try:
            if is_new:
                self._require_no_run()
            yield
        finally:
            lock.release()
            if is_created_here and {each.name for each in self.path.iterdir()} <= {_LOCK}:
                (self.path / _LOCK).unlink(missing_ok=True)
                with suppress(OSError):
                    self.path.rmdir()

    @contextmanager
    def start_run(self, config: Mapping[str, Any]) -> Iterator[None]:
        """Write the config after the block's files: it marks the directory as a run."""
        (self.path / _STARTING).touch()
        self.remove(FROZEN)  # from a start that was killed
        yield
        self.write_json(CONFIG, {"format": FORMAT, **config})
        (self.path / _STARTING).unlink()

    def has(self, name: str) -> bool:
        """Tell whether a file exists."""
        return (self.path / name).exists()

    def remove(self, *names: str) -> None:
        """Delete files if they exist."""
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def read_config(self) -> dict[str, Any]:
        """Return the config, or raise `InputError` if it is missing, damaged or too new."""
        if not self.has(CONFIG):
            raise InputError(
                f"{self.path} is not a run directory: it has no {CONFIG}. A run that was stopped "
                "before its first generation continues when you give the same command again."
            )
        config = self.read_json(CONFIG)
        self._require_format(config.get("format") if isinstance(config, dict) else None, CONFIG)
        if error := find_schema_error(config):
            raise InputError(f"{self.path / CONFIG} is damaged at {error}")
        return upgrade_format_1_config(config) if config["format"] == 1 else config

    def read_json(self, name: str) -> Any:
        with self.reading(name) as path:
            return json.loads(path.read_bytes())

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        finite = {
            k: None if type(v) is float and not isfinite(v) else v for k, v in content.items()
        }
        text = json.dumps(finite, indent=2, ensure_ascii=False) + "\n"
        write_atomically(self.path / name, text.encode())

    def write_table(self, name: str, rows: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        columns = dict.fromkeys(name for row in rows for name in row)
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: escape_formula(cell) for name, cell in row.items()} for row in rows)
        write_atomically(self.path / name, text.getvalue().encode())

    def read_arrays(self, name: str) -> tuple[Arrays, dict[str, Any]]:
        """Invert `write_arrays`."""
        with self.reading(name) as path, safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            self._require_format(int(header.get("format", 0)), name)
            names = file.keys()
            facts = json.loads(header["facts"]) | {"format": int(header["format"])}
            return {key: file.get_tensor(key).copy() for key in names}, facts

    def write_arrays(self, name: str, arrays: Arrays, header_values: Mapping[str, Any]) -> None:
        """Write arrays, with the format's version and some JSON in the file's header."""
        packed = {key: np.asarray(value, order="C") for key, value in arrays.items()}
        header = {"format": str(FORMAT), "facts": json.dumps(header_values)}
        save_atomically(
            self.path / name, partial(safetensors.numpy.save_file, packed, metadata=header)
        )

    def write_model(self, model: nn.Module) -> None:
        """Write the model's whole state to one file."""
        save_state_dict(self.path / MODEL, model.state_dict())
        self.remove(FROZEN)

    def write_checkpoint_model(self, model: nn.Module, evolved_names: Collection[str]) -> None:
        """Write the model's state. Large frozen parameters go to their own file, only once."""
        evolved = {id(model.get_parameter(name)) for name in evolved_names}
        state = model.state_dict()
        frozen = {
            name: state[name]
            for name, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, nn.Parameter) and id(value) not in evolved
        }
        if sum(value.nbytes for value in frozen.values()) >= MIN_FROZEN_BYTES:
            if not self.has(FROZEN):
                save_state_dict(self.path / FROZEN, frozen)
            state = {name: state[name] for name in state.keys() - frozen.keys()}
        save_state_dict(self.path / MODEL, state)

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Report whatever goes wrong in the block as damage to that file."""
        try:
            yield self.path / name
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(f"{self.path / name} is missing or damaged: {reason:.300}") from error

    def _require_no_run(self) -> None:
        if self.has(CONFIG) or not self.has(_STARTING):
            for name in (
                CONFIG,
                HISTORY,
                METRICS,
                MODEL,
                FROZEN,
                CHECKPOINT,
                EXTRAS,
                FRONT,
                FIGURES,
            ):
                if self.has(name):
                    raise InputError(
                        f"{self.path} already holds {name}, and a run is never overwritten. "
                        "Choose another directory, or resume that run."
                    )

    def _require_format(self, found: object, name: str) -> None:
        if found not in range(1, FORMAT + 1):
            raise InputError(
                f"{self.path / name} has format {found}, and this deap_nets reads up to {FORMAT}. "
                "It is from a newer release or from another program."
            )
