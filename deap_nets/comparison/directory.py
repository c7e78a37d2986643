"""A study's directory: a run directory for each method and seed, and a record of each method."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deap_nets.errors import InputError
from deap_nets.runs.directory import CONFIG, FIGURES, RunDirectory

METHODS, PROBLEMS, RECORD = "methods", "problems", "method.json"
TABLE_FILES = ("table.txt", "table.md", "table.tex", "table.csv", "runs.csv")
_MAX_NAME_LENGTH = 40
_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)\d")


class StudyDirectory:
    """The paths and records within the output directory of `compare`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    @contextmanager
    def lock(self, subdirectory: str) -> Iterator[None]:
        """Lock the directory against other processes.

        Args:
            subdirectory: `METHODS` for a study of one problem, or `PROBLEMS` for one of several.

        Raises:
            InputError: If a new study would overwrite a file.
        """
        directory = RunDirectory(self.path)
        with directory.lock(is_new=False):
            existing = [name for name in (*TABLE_FILES, FIGURES, CONFIG) if directory.has(name)]
            if existing and not directory.has(subdirectory):
                kind = "one problem" if subdirectory == METHODS else "several problems"
                raise InputError(
                    f"{self.path} holds {existing[0]}, and is not a study of {kind}. "
                    "Pass another `out`."
                )
            yield

    def get_problem_path(self, problem_name: str) -> Path:
        """Return the directory of one problem's study."""
        return self.path / PROBLEMS / to_directory_name(problem_name)

    def get_method_path(self, method_name: str) -> Path:
        """Return the directory of a method's runs."""
        return self.path / METHODS / to_directory_name(method_name)

    def get_run_path(self, method_name: str, seed: int) -> Path:
        """Return the directory of one run."""
        return self.get_method_path(method_name) / f"seed-{seed}"

    def find_runs(self, method_name: str) -> list[Path]:
        """Return the directories of a method's runs that have started."""
        configs = self.get_method_path(method_name).glob(f"seed-*/{CONFIG}")
        return sorted(config.parent for config in configs)

    def read_record(self, method_name: str) -> dict[str, Any]:
        """Return a method's record. Its key "of" holds the descriptions of the options."""
        directory = RunDirectory(self.get_method_path(method_name))
        with directory.reading(RECORD):
            record = directory.read_json(RECORD)
            return record | {"of": dict(record["of"])}

    def write_record(self, method_name: str, record: Mapping[str, Any]) -> None:
        """Replace a method's record."""
        path = self.get_method_path(method_name)
        path.mkdir(parents=True, exist_ok=True)
        RunDirectory(path).write_json(RECORD, {"name": method_name, **record})


def to_directory_name(name: str) -> str:
    """Return a name that is valid and unique on every file system, also if it ignores case."""
    slug = "-".join(re.findall(r"[a-z0-9_]+", name.lower()))[:_MAX_NAME_LENGTH]
    if slug == name and not _WINDOWS_DEVICES.fullmatch(slug):
        return name
    return f"{slug or 'method'}+{hashlib.sha256(name.encode()).hexdigest()[:8]}"
