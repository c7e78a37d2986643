"""Saves figures as files. No display is needed."""

import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from deap import tools
from matplotlib import rc_context

from deap_nets.algorithms.archives import ARCHIVE_PREFIX
from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.genomes.serialization import strip_prefix
from deap_nets.plots.archive import archive
from deap_nets.plots.classification import confusion, roc
from deap_nets.plots.columns import HistoryColumns
from deap_nets.plots.curves import HistorySource, XAxis, compare, curves, diversity, hypervolume
from deap_nets.plots.front import front
from deap_nets.plots.regression import predictions
from deap_nets.plots.style import RunSource, draw_off_screen, open_run
from deap_nets.plots.weights import find_image_shape, weights, weights_animation
from deap_nets.runs.directory import FIGURES
from deap_nets.system.files import attach_filename_to_errors, write_atomically

FigureFunctions = dict[str, Callable[[], Any]]
FORMATS = ("png", "pdf", "svg")
PRINT_DPI = 300
MAX_TARGETS = 12


def save_figures(
    run: RunSource, out: str | Path | None = None, *, animation: bool = False, format: str = "png"
) -> list[Path]:
    """Save every figure that applies to a run.

    Args:
        run: A `Result` or a run directory.
        out: The output directory. The default is `figures` in the run directory.
        animation: Whether to save the animation of the weights as a GIF too.
        format: "png", "pdf" or "svg".

    Returns:
        The paths of the files.

    Raises:
        InputError: If there is neither `out` nor a run directory, or `format` is unknown.
    """
    result = open_run(run)
    if out is None and result.folder is None:
        raise InputError("This result has no run directory. Pass out, a directory for the figures.")
    directory = Path(out or Path(result.folder or "", FIGURES))
    columns = HistoryColumns(result.logbook)
    figure_functions: FigureFunctions = {
        f"curves-{re.sub(r'[^0-9A-Za-z_-]', '_', metric)}": partial(curves, result, metric)
        for metric in columns.metrics
    }
    is_applicable: dict[Callable[..., Any], Any] = {
        diversity: "diversity" in columns and any(result.logbook.select("diversity")),
        hypervolume: "hypervolume" in columns,
        front: result.front,
        archive: strip_prefix(ARCHIVE_PREFIX, result.arrays),
        roc: "probabilities" in result.arrays,
        confusion: "probabilities" in result.arrays,
        weights: find_image_shape(result),
    }
    figure_functions |= {
        draw.__name__: partial(draw, result) for draw, applies in is_applicable.items() if applies
    }
    figure_functions |= {
        f"curves-{name}": partial(curves, result, name)
        for name in ("coverage", "qd_score")
        if name in columns
    }
    targets = result.arrays["predictions"].shape[1] if "predictions" in result.arrays else 0
    for target in range(min(targets, MAX_TARGETS)):
        name = "predictions" if targets == 1 else f"predictions-{target}"
        figure_functions[name] = partial(predictions, result, target)
    paths = write_figures(figure_functions, directory, format)
    if animation:
        paths.append(directory / "weights.gif")
        with attach_filename_to_errors(paths[-1]):
            weights_animation(result).save(paths[-1], writer="pillow")
    return paths


def save_comparison(
    runs: Sequence[HistorySource],
    out: str | Path,
    metric: str | None = None,
    *,
    format: str = "png",
) -> list[Path]:
    """Save `compare`'s figure by generation, by evaluations and, if they are logged, by seconds.

    Args:
        runs: Results, run directories or DEAP Logbooks.
        out: The output directory.
        metric: The metric or history column, as for `compare`.
        format: "png", "pdf" or "svg".

    Returns:
        The paths of the files.
    """
    sources = [run if isinstance(run, tools.Logbook) else open_run(run) for run in runs]
    logged = [HistoryColumns(getattr(source, "logbook", source)) for source in sources]
    x_axes = [x for x in get_args(XAxis) if all(x in columns for columns in logged)]
    figure_functions: FigureFunctions = {
        f"by-{x}": partial(compare, sources, metric, x=x) for x in x_axes
    }
    return write_figures(figure_functions, Path(out), format)


def write_figures(figure_functions: FigureFunctions, directory: Path, format: str) -> list[Path]:
    """Call each function, and save the figure that it draws under its key."""
    if format not in FORMATS:
        raise build_unknown_name_error("format", format, FORMATS)
    paths = []
    for name, draw in figure_functions.items():
        # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
        with draw_off_screen(), rc_context({"pdf.fonttype": 42}):
            draw().figure.savefig(content := io.BytesIO(), format=format, dpi=PRINT_DPI)
        directory.mkdir(parents=True, exist_ok=True)
        paths.append(directory / f"{name}.{format}")
        write_atomically(paths[-1], content.getvalue())
    return paths
