"""The Pareto front."""

from matplotlib.axes import Axes

from deap_nets.errors import build_unknown_name_error
from deap_nets.plots.style import (
    COLORS,
    LEGEND_ABOVE_AXES,
    RunSource,
    add_legend,
    open_run,
    prepare_axes,
)


def front(
    run: RunSource, *, x: str | None = None, y: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the Pareto front on training and validation data, and mark its knee.

    Args:
        run: A `Result` or a run directory.
        x: The objective on the horizontal axis. The default is the second.
        y: The objective on the vertical axis. The default is the first.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the run has no front, or no such objective.
    """
    members = open_run(run).front
    knee = members.knee()
    x, y = x or members.objectives[1], y or members.objectives[0]
    for name in (x, y):
        if name not in members.objectives:
            raise build_unknown_name_error("objective", name, members.objectives)
    rows, ax = members.rows(), prepare_axes(ax, x, y)
    ax.grid(alpha=0.25)
    handles = []
    for split, color, marker in zip(("train", "validation"), COLORS, "ox", strict=False):
        xs, ys = ([row[f"{split}_{name}"] for row in rows] for name in (x, y))
        handles.append(ax.scatter(xs, ys, s=16, color=color, marker=marker))
    knee_row = rows[members.index(knee)]
    knee_point = knee_row[f"validation_{x}"], knee_row[f"validation_{y}"]
    handles.append(ax.scatter(*knee_point, s=160, facecolors="none", edgecolors="black"))
    add_legend(ax, handles, ["training", "validation", "knee"], **LEGEND_ABOVE_AXES)
    return ax
