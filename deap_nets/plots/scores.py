"""The final score of every seed, for each method of a study."""

from collections.abc import Mapping
from math import ceil
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deap_nets.plots.style import (
    AXIS_LABEL_WIDTH,
    COLORS,
    FIGURE_SIZE,
    LEGEND_ABOVE_AXES,
    MAX_LABEL_LENGTH,
    add_legend,
    create_figure,
    prepare_axes,
    show_percentages,
)

ScoresByMethod = Mapping[str, np.ndarray]


def draw_scores(scores: ScoresByMethod, label: str, is_percentage: bool) -> Axes:
    """Draw a dot for each seed and a bar at each method's median."""
    ax = prepare_axes(None, label, "", (FIGURE_SIZE[0], 1.2 + 0.45 * len(scores)))
    add_legend(ax, *_draw_score_panel(ax, scores, is_percentage), **LEGEND_ABOVE_AXES)
    return ax


def draw_problem_scores(
    problems: Mapping[str, tuple[ScoresByMethod, str, bool]], mean_ranks: Mapping[str, float]
) -> Figure:
    """Draw a panel for each problem, from the arguments of `draw_scores`, and the mean ranks."""
    row_count = ceil((len(problems) + 1) / 2)
    figure = create_figure((8.0, 0.4 + row_count * (1.1 + 0.35 * len(mean_ranks))))
    for index, (name, (scores, label, is_percentage)) in enumerate(problems.items(), start=1):
        ax = prepare_axes(figure.add_subplot(row_count, 2, index), label, "")
        ax.set_title(fill(name, AXIS_LABEL_WIDTH), loc="left", parse_math=False)
        legend_entries = _draw_score_panel(ax, scores, is_percentage)
    figure.legend(*legend_entries, loc="outside upper right", ncols=2, frameon=False)

    ax = figure.add_subplot(row_count, 2, len(problems) + 1)
    prepare_axes(ax, "mean rank (1 is best)", "").set_title("all problems", loc="left")
    bars = ax.barh(range(len(mean_ranks)), list(mean_ranks.values()), 0.5, color="0.6")
    ax.bar_label(bars, fmt="%.2f", padding=3)
    ax.set_xlim(0, 1.15 * len(mean_ranks))
    _label_methods(ax, list(mean_ranks))
    return figure


def _draw_score_panel(
    ax: Axes, scores: ScoresByMethod, is_percentage: bool
) -> tuple[list, list[str]]:
    """Draw the scores, and return the legend's handles and labels."""
    for row, values in enumerate(scores.values()):
        # The vertical offsets keep equal scores visible.
        heights = row + np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]
        (dots,) = ax.plot(values, heights, "o", color=COLORS[0], alpha=0.6, markersize=5, mew=0)
        (median,) = ax.plot(np.median(values), row, "|", color="black", markersize=16, mew=1.5)
    _label_methods(ax, list(scores))
    ax.grid(axis="x", alpha=0.25)
    ax.locator_params(axis="x", nbins=5)
    if is_percentage:
        show_percentages(ax.xaxis)
    if len(values) == 1:
        return [dots], ["one seed"]
    return [dots, median], ["one seed", f"median of {len(values)} seeds"]


def _label_methods(ax: Axes, names: list[str]) -> None:
    labels = [fill(name, MAX_LABEL_LENGTH, max_lines=2, placeholder="…") for name in names]
    ax.set_yticks(range(len(names)), labels, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
