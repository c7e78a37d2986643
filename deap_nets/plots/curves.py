"""A run's history as curves."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from deap import tools
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from deap_nets.errors import InputError
from deap_nets.options import HardwareOptions
from deap_nets.plots.columns import HistoryColumns
from deap_nets.plots.style import (
    MARKERS,
    RunSource,
    add_legend,
    get_line_style,
    open_run,
    prepare_axes,
    show_percentages,
)
from deap_nets.runs.result import Result

XAxis = Literal["generation", "evaluations", "seconds"]
HistorySource: TypeAlias = RunSource | tools.Logbook  # noqa: UP040 (isinstance refuses a type statement)


def curves(
    run: HistorySource,
    metric: str | None = None,
    *,
    x: XAxis = "generation",
    ax: Axes | None = None,
) -> Axes:
    """Draw a metric's history on training and validation data.

    Args:
        run: A `Result`, a run directory or a DEAP `Logbook`.
        metric: The metric, or a Logbook's chapter or statistic. The default is the accuracy, or
            else the first objective, or all statistics of a Logbook.
        x: The horizontal axis: "generation", "evaluations" or "seconds".
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the history has no such column.
    """
    source = _open_history_source(run)
    return _draw_history(source, *_read_columns(source).choose_columns(metric), x, ax)


def compare(
    runs: Sequence[HistorySource] | Mapping[str, HistorySource | Sequence[HistorySource]],
    metric: str | None = None,
    *,
    x: XAxis = "generation",
    ax: Axes | None = None,
) -> Axes:
    """Draw the histories of several runs, as the median and the quartiles of each group of seeds.

    Args:
        runs: A dict from labels to runs or to lists of runs. In a list, the runs that differ only
            in their seed form a group; DEAP Logbooks hold no settings, so they do not.
        metric: The metric or history column. The default is the validation accuracy, or else the
            first objective on validation data.
        x: The horizontal axis: "generation", "evaluations" or "seconds".
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If there are no runs, or a history has no such column.
    """
    groups = {label: list(map(_read_columns, group)) for label, group in _group_runs(runs).items()}
    if not groups or not all(groups.values()):
        raise InputError("There are no runs to compare.")
    column = next(iter(groups.values()))[0].choose_comparison_column(metric)
    ax, handles = _prepare_history_axes(ax, x, column.replace("_", " ", 1)), []
    for index, group in enumerate(groups.values()):
        grid = np.unique(np.concatenate([columns[x] for columns in group]))
        grid = grid[grid <= min(columns[x][-1] for columns in group)]
        values = np.array([np.interp(grid, columns[x], columns[column]) for columns in group])
        lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
        # Markers distinguish the lines in greyscale. Their offsets keep them from overlapping.
        style = get_line_style(index)
        style.update(marker=MARKERS[index % len(MARKERS)], markersize=5)
        handles += ax.plot(grid, median, markevery=(0.15 * index / len(groups), 0.15), **style)
        if len(group) > 1:
            ax.fill_between(grid, lower, upper, color=style["color"], alpha=0.15, lw=0)
    _use_percentages_for_accuracy(ax, column)
    labels, title = list(groups), None
    if len(seed_counts := set(map(len, groups.values()))) > 1:
        labels = [f"{label} (n = {len(group)})" for label, group in groups.items()]
        title = "median of n seeds, with quartiles"
    elif (seed_count := seed_counts.pop()) > 1:
        title = f"median of {seed_count} seeds, with quartiles"
    add_legend(ax, handles, labels, title=title, alignment="left", handlelength=3.5)
    return ax


def diversity(run: RunSource, *, x: XAxis = "generation", ax: Axes | None = None) -> Axes:
    """Draw the history of the genes' standard deviation within the population.

    Args:
        run: A `Result` or a run directory.
        x: The horizontal axis: "generation", "evaluations" or "seconds".
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.
    """
    return _draw_history(
        open_run(run), "a gene's standard deviation", {"diversity": "diversity"}, x, ax
    )


def hypervolume(run: RunSource, *, x: XAxis = "generation", ax: Axes | None = None) -> Axes:
    """Draw the history of the hypervolume that NSGA-II's front dominates.

    Args:
        run: A `Result` or a run directory.
        x: The horizontal axis: "generation", "evaluations" or "seconds".
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the run has no front.
    """
    return _draw_history(open_run(run), "hypervolume", {"hypervolume": "training front"}, x, ax)


def _open_history_source(run: HistorySource) -> Result | tools.Logbook:
    return run if isinstance(run, tools.Logbook) else open_run(run)


def _read_columns(source: Result | tools.Logbook) -> HistoryColumns:
    return HistoryColumns(source.logbook if isinstance(source, Result) else source)


def _draw_history(
    source: Result | tools.Logbook, y: str, labels: dict[str, str], x: XAxis, ax: Axes | None
) -> Axes:
    """Draw the columns that `labels` names, and mark when the returned model was found."""
    columns = _read_columns(source)
    lines = [(columns[x], columns[name]) for name in labels]
    ax, entries = _prepare_history_axes(ax, x, y), list(labels.values())
    handles = [ax.plot(*line, **get_line_style(index))[0] for index, line in enumerate(lines)]
    _use_percentages_for_accuracy(ax, y)
    if isinstance(source, Result) and "best_generation" in source.metrics:
        best = source.metrics["best_generation"]
        best_x = float(np.interp(best, columns["generation"], columns[x]))
        handles.append(ax.axvline(best_x, color="0.3", lw=1, linestyle=":"))
        entries.append(f"returned model (generation {best:,})")
    add_legend(ax, handles, entries, ncols=1 + len(entries) // 7)
    return ax


def _use_percentages_for_accuracy(ax: Axes, metric: str) -> None:
    """Label the vertical axis in percent, as tables do, if it shows an accuracy from 0 to 1."""
    if metric.endswith("accuracy") and ax.dataLim.ymin >= 0 and ax.dataLim.ymax <= 1:
        show_percentages(ax.yaxis)


def _prepare_history_axes(ax: Axes | None, x: XAxis, y: str) -> Axes:
    ax = prepare_axes(ax, x, y)
    ax.grid(alpha=0.25)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=x != "seconds"))
    return ax


def _group_runs(runs: Any) -> Mapping[str, Sequence[Result | tools.Logbook]]:
    def open_group(group: Any) -> list[Result | tools.Logbook]:
        return list(
            map(_open_history_source, [group] if isinstance(group, HistorySource) else group)
        )

    if isinstance(runs, Mapping):
        return {label: open_group(group) for label, group in runs.items()}
    sources = open_group(runs)
    logbooks = [source for source in sources if isinstance(source, tools.Logbook)]
    return {
        **_group_by_settings([source for source in sources if isinstance(source, Result)]),
        **{f"logbook {number}": [logbook] for number, logbook in enumerate(logbooks, start=1)},
    }


def _group_by_settings(results: list[Result]) -> dict[str, list[Result]]:
    """Group runs, and label each group by its algorithm and the settings that distinguish it."""
    ignored = {"seed", "checkpoint_every", *HardwareOptions.__annotations__}
    all_settings: list[dict[str, Any]] = [
        {name: value for name, value in result.settings.items() if name not in ignored}
        | result.origin
        for result in results
    ]
    groups: dict[str, list[Result]] = {}
    for result, settings in zip(results, all_settings, strict=True):
        kind = settings.get("preset", settings["algorithm"])
        same_algorithm = [
            other for other in all_settings if other.get("preset", other["algorithm"]) == kind
        ]
        distinct = [
            f"{name}={value}"
            for name, value in settings.items()
            if any(
                str(other.get(name)) != str(value)
                for other in (all_settings if name in result.origin else same_algorithm)
            )
        ]
        groups.setdefault(", ".join([kind, *distinct]), []).append(result)
    return groups
