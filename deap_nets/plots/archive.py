"""The archive of `map-elites` as a heat map."""

import numpy as np
from matplotlib.axes import Axes

from deap_nets.algorithms.archives import ARCHIVE_PREFIX
from deap_nets.errors import InputError
from deap_nets.genomes.serialization import strip_prefix
from deap_nets.plots.columns import HistoryColumns
from deap_nets.plots.style import RunSource, open_run, prepare_axes

HEAT_MAP_SIZE, SINGLE_ROW_SIZE = (5.6, 4.4), (6.4, 2.0)


def archive(run: RunSource, *, x: int = 1, y: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw the score of each cell's elite. Better scores are brighter, and empty cells are blank.

    With more than two measures, a position shows the best elite over the other measures.

    Args:
        run: A `Result` or a run directory.
        x: The number of the measure on the horizontal axis, counted from 1.
        y: The same for the vertical axis. The default is the first other measure.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the run has no archive, or `x` and `y` are not two of its measures.
    """
    result = open_run(run)
    if not (arrays := strip_prefix(ARCHIVE_PREFIX, result.arrays)):
        raise InputError(
            "This run has no archive. Only a run of map-elites that has ended has one."
        )
    shape, direction = arrays["shape"], arrays["direction"].item()
    numbers = range(1, len(shape) + 1)
    y = next((number for number in numbers if number != x), None) if y is None else y
    if x not in numbers or y not in (*numbers, None) or x == y:
        raise InputError(f"x and y must be different measures from 1 to {len(shape)}, got {x, y}.")
    objectives = np.full(shape, np.nan)
    objectives.flat[arrays["index"]] = arrays["objective"]
    shown = [number - 1 for number in (y, x) if number is not None]
    objectives = np.moveaxis(objectives, shown, range(len(shown)))
    best = np.fmax.reduce(objectives.reshape(*shape[shown], -1), axis=-1)
    lower, upper = arrays["ranges"].T
    edges = [np.linspace(lower[axis], upper[axis], shape[axis] + 1) for axis in shown]

    size, y_label = (HEAT_MAP_SIZE, f"measure {y}") if y else (SINGLE_ROW_SIZE, "")
    ax = prepare_axes(ax, f"measure {x}", y_label, size)
    ax.spines[:].set_visible(True)
    ax.locator_params(nbins=5)
    ax.yaxis.set_visible(y is not None)
    mesh = ax.pcolormesh(
        edges[-1],
        edges[0] if y else [0, 1],
        np.atleast_2d(best * direction),
        cmap="viridis" if direction > 0 else "viridis_r",
        rasterized=True,
    )
    colorbar = ax.figure.colorbar(mesh, ax=ax)
    colorbar.set_label(HistoryColumns(result.logbook).metrics[0], parse_math=False)
    return ax
