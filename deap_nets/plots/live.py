"""Curves that redraw in a notebook during a run."""

import io
import time
from typing import Any

from deap_nets.plots.curves import curves
from deap_nets.plots.style import create_figure, draw_off_screen
from deap_nets.runs.loop import State

MAX_DRAWING_TIME_FRACTION = 0.1


class LiveCurves:
    """A callback for `evolve` that redraws a metric's curves.

    Args:
        metric: The metric, as for `curves`.
        seconds: The minimum interval between two redraws.
    """

    def __init__(self, metric: str | None = None, seconds: float = 1.0) -> None:
        self.metric, self.seconds = metric, seconds
        with draw_off_screen():
            self.figure = create_figure()
        self._ax = self.figure.add_subplot()
        self._next_draw_time = 0.0
        self._output: Any = None

    def __call__(self, state: State) -> None:
        start_time = time.perf_counter()
        if start_time < self._next_draw_time and not state.is_last:
            return
        from IPython.display import Image, display

        self._ax.clear()
        curves(state.logbook, self.metric, ax=self._ax)
        self.figure.savefig(png := io.BytesIO(), format="png")
        if self._output is None:
            self._output = display(Image(png.getvalue()), display_id=True)
        else:
            self._output.update(Image(png.getvalue()))
        self._next_draw_time = start_time + max(
            self.seconds, (time.perf_counter() - start_time) / MAX_DRAWING_TIME_FRACTION
        )
