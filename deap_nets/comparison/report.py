"""The output formats that all kinds of study share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from deap_nets.comparison.directory import TABLE_FILES
from deap_nets.comparison.tables import Table, to_csv
from deap_nets.runs.directory import FIGURES
from deap_nets.system.files import write_atomically


class Report(ABC):
    """Prints as a table, and saves that table, its numbers and its figures."""

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """Return one row for each method."""

    @abstractmethod
    def to_dataframe(self) -> pd.DataFrame:
        """Return one row for each run."""

    @abstractmethod
    def _build_table(self) -> Table:
        """Return the formatted table."""

    @abstractmethod
    def _get_figure_functions(self) -> dict[str, Callable[[], Any]]:
        """Return a function that draws each figure, by file name."""

    def to_markdown(self) -> str:
        """Return the table and its notes in Markdown."""
        return self._build_table().to_markdown()

    def to_latex(self) -> str:
        """Return a LaTeX `table` with the notes as its caption. It needs the booktabs package."""
        return self._build_table().to_latex()

    def save(self, out: str | Path, formats: Sequence[str] = ("png", "pdf")) -> list[Path]:
        """Write the tables and the figures.

        Args:
            out: The output directory.
            formats: The figures' file types, from "png", "pdf" and "svg".

        Returns:
            The paths of the files.
        """
        directory, table = Path(out).expanduser(), self._build_table()
        texts = [f"{text}\n" for text in (table.to_text(), table.to_markdown(), table.to_latex())]
        texts += [to_csv(self.summary().reset_index()), to_csv(self.to_dataframe())]
        directory.mkdir(parents=True, exist_ok=True)
        paths = [directory / name for name in TABLE_FILES]
        for path, text in zip(paths, texts, strict=True):
            # Excel reads a CSV as UTF-8 only if it starts with a byte order mark.
            write_atomically(path, text.encode("utf-8-sig" if path.suffix == ".csv" else "utf-8"))
        for format in [formats] if isinstance(formats, str) else formats:
            from deap_nets.plots.saving import write_figures  # matplotlib is slow to import

            paths += write_figures(self._get_figure_functions(), directory / FIGURES, format)
        return paths

    def __repr__(self) -> str:
        return self._build_table().to_text()

    def _repr_html_(self) -> str:
        return self._build_table().to_html()
