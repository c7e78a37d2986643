"""`deap-nets plot`."""

from pathlib import Path
from typing import Literal

import deap_nets as dn
from deap_nets.cli.train import Switch


def plot(
    directory: Path,
    /,
    *others: Path,
    out: Path | None = None,
    metric: str | None = None,
    format: Literal["png", "pdf", "svg"] = "png",
    animation: Switch = False,
) -> None:
    """Draw one run's figures again, or compare several runs.

    Parameters
    ----------
    directory
        A run directory.
    others
        Runs to compare it with. Those that differ only in their seed form one band.
    out
        The directory for the figures. Default: the run's figures/, or comparison/ for several runs.
    metric
        The history column to compare. Default: validation accuracy.
    format
        The figures' file type. A PNG has 300 dots per inch.
    animation
        Also save the weights over time as a GIF.
    """
    if others:
        out = out or Path("comparison")
        paths = dn.plots.save_comparison([directory, *others], out, metric, format=format)
    else:
        paths = dn.plots.save_figures(directory, out, animation=animation, format=format)
    print(*paths, sep="\n")
