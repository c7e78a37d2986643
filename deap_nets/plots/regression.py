"""Figures of a regression on the test rows or, if there are none, on the validation rows."""

from matplotlib.axes import Axes

from deap_nets.errors import InputError
from deap_nets.plots.style import (
    COLORS,
    LEGEND_ABOVE_AXES,
    RunSource,
    add_legend,
    get_held_out_split,
    open_run,
    prepare_axes,
)

# More points than this are drawn more transparent, and rasterized within a PDF or SVG.
MAX_VECTOR_POINTS = 2000


def predictions(run: RunSource, target: int = 0, *, ax: Axes | None = None) -> Axes:
    """Draw predicted against actual values.

    Args:
        run: A `Result` or a run directory.
        target: The index of the target, if there are several.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the run is not a finished regression run, or `target` is out of range.
    """
    from sklearn.metrics import r2_score

    result = open_run(run)
    if "predictions" not in result.arrays:
        raise InputError("This figure needs a regression run that has ended.")
    rows, count = result.arrays["targets"].shape
    if not 0 <= target < count:
        raise InputError(f"This run's targets are numbered from 0 to {count - 1}, not {target}.")
    actual, predicted = (result.arrays[name][:, target] for name in ("targets", "predictions"))
    name = "value" if count == 1 else f"target {target}"
    ax = prepare_axes(
        ax, f"actual {name} ({get_held_out_split(result)})", f"predicted {name}", (5.0, 5.0)
    )
    size, alpha = (4, 0.2) if rows > MAX_VECTOR_POINTS else (16, 0.7)
    points = ax.scatter(actual, predicted, size, COLORS[0], alpha=alpha, lw=0)
    points.set_rasterized(rows > MAX_VECTOR_POINTS)
    limits = (*ax.get_xlim(), *ax.get_ylim())
    span = min(limits), max(limits)
    (diagonal,) = ax.plot(span, span, color="0.3", lw=1, linestyle="--")
    ax.set(xlim=span, ylim=span, aspect="equal")
    ax.locator_params(nbins=5)
    fit = f"{rows:,} rows, R² {r2_score(actual, predicted):.3f}"
    add_legend(ax, [points, diagonal], [fit, "predicted = actual"], **LEGEND_ABOVE_AXES)
    return ax
