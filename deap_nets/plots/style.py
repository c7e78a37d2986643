"""The style and the helpers that all figures share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from deap_nets.runs.result import Result
from deap_nets.runs.storage import load_run

RunSource = Result | str | Path

# The palette of Okabe and Ito, which colour-blind readers can tell apart, without its yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINE_STYLES = ("-", "--", ":", "-.")
MARKERS = "os^Dvx*P"
FIGURE_SIZE = (6.4, 4.0)
MAX_LABEL_LENGTH = 28
# The position of a legend whose markers could be mistaken for data.
LEGEND_ABOVE_AXES: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": 3}
# Longer labels are wrapped, or they would run off the figure.
AXIS_LABEL_WIDTH, LEGEND_LABEL_WIDTH = 36, 56

_is_off_screen = ContextVar("is_for_file", default=False)


def open_run(run: RunSource) -> Result:
    """Return the result, reading it if a run directory is given."""
    return run if isinstance(run, Result) else load_run(run)


@contextmanager
def draw_off_screen() -> Iterator[None]:
    """Keep new figures out of pyplot, so that they need no display and no closing."""
    token = _is_off_screen.set(True)
    try:
        yield
    finally:
        _is_off_screen.reset(token)


def create_figure(size: tuple[float, float] = FIGURE_SIZE) -> Figure:
    """Return an empty figure with a constrained layout."""
    if _is_off_screen.get():
        return Figure(figsize=size, layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained")


def prepare_axes(ax: Axes | None, x: str, y: str, size: tuple[float, float] = FIGURE_SIZE) -> Axes:
    """Return `ax`, or a new figure's, with its axes labelled."""
    ax = ax or create_figure(size).add_subplot()
    ax.set_xlabel(fill(x, AXIS_LABEL_WIDTH), parse_math=False)
    ax.set_ylabel(fill(y, AXIS_LABEL_WIDTH), parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def get_line_style(index: int) -> dict[str, Any]:
    """Return a colour and a dash pattern that distinguish up to 28 lines."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
    }


def show_percentages(axis: Axis) -> None:
    """Label an axis whose values are fractions with percentages."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(100 * value, 6):g}%"))


def add_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str], **options: Any) -> None:
    """Add a legend whose labels appear as typed, `$` and a leading `_` included."""
    drawn = ax.legend(handles, ["label"] * len(handles), frameon=False, **options)
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set(text=fill(str(label), LEGEND_LABEL_WIDTH), parse_math=False)


def get_held_out_split(result: Result) -> str:
    """Return which rows the result's arrays hold."""
    if not result.metrics:
        return "held-out"
    return "test" if any(name.startswith("test_") for name in result.metrics) else "validation"


def get_class_labels(result: Result) -> list[str]:
    """Return the class names, truncated to `MAX_LABEL_LENGTH`."""
    names = result.target.get_class_names()
    return [
        name if len(name) <= MAX_LABEL_LENGTH else f"{name[: MAX_LABEL_LENGTH - 1]}…"
        for name in names
    ]
