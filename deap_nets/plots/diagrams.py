"""Diagrams of a network's layers, and of the distribution that an operator gives a gene."""

import random
from copy import deepcopy

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor, nn

from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.genomes.individual import Individual
from deap_nets.operators import cx_sbx, mut_polynomial
from deap_nets.plots.style import (
    COLORS,
    LEGEND_ABOVE_AXES,
    RunSource,
    add_legend,
    get_line_style,
    open_run,
    prepare_axes,
)

MAX_LAYERS = 30


def architecture(run: RunSource, *, ax: Axes | None = None) -> Axes:
    """Draw the output size of the last 30 layers, and mark the layers that evolved.

    Args:
        run: A `Result` or a run directory.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the run has no data set, which defines the model's input.
    """
    result = open_run(run)
    if result.transform is None or not result.transform.shape:
        raise InputError(
            "plots.architecture needs a run on a data set, which defines the model's input. "
            "For a black box or an environment, print(result.model) lists the layers."
        )
    model = deepcopy(result.model)
    evolved = {model.get_submodule(name.rpartition(".")[0]) for name in result.evolved}
    layers: list[tuple[nn.Module, torch.Size]] = []

    def record_output(layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and not list(layer.children()):
            layers.append((layer, output.shape[1:]))

    for part in model.modules():
        part.register_forward_hook(record_output)
    try:
        with torch.no_grad():
            model(torch.zeros(1, *result.transform.shape))
    except (RuntimeError, TypeError, IndexError) as error:
        raise InputError(
            f"plots.architecture cannot run this model on a row of float32 zeros: {error}"
        ) from error
    layers = layers[-MAX_LAYERS:]
    ax = prepare_axes(ax, "output size per sample", "layer", (6.4, 1.4 + 0.26 * len(layers)))
    colors = [COLORS[layer in evolved] for layer, _ in layers]
    bars = ax.barh(
        range(len(layers)), [shape.numel() for _, shape in layers], color=colors, log=True
    )
    ax.bar_label(bars, [" x ".join(map(str, shape)) for _, shape in layers], padding=3, size=8)
    ax.set_yticks(range(len(layers)), [type(layer).__name__ for layer, _ in layers])
    ax.set_xlim(1, 12 * ax.get_xlim()[1])
    ax.invert_yaxis()
    kinds = {
        "evolved" if color == COLORS[1] else "fixed": bar
        for color, bar in zip(colors, bars, strict=True)
    }
    add_legend(ax, list(kinds.values()), list(kinds), **LEGEND_ABOVE_AXES)
    return ax


def operator_spread(
    operator: str = "sbx", etas: tuple[float, ...] = (2, 5, 20), *, ax: Axes | None = None
) -> Axes:
    """Draw the distribution of a child's gene under an operator, within the bounds ±1.

    Args:
        operator: "sbx", for parents of -0.3 and 0.3, or "polynomial", for a parent of 0.3.
        etas: The distribution indices to draw.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `operator` is unknown.
    """
    if operator not in ("sbx", "polynomial"):
        raise build_unknown_name_error("operator", operator, ("sbx", "polynomial"))
    ax, handles, state = prepare_axes(ax, "the child's gene", "density"), [], random.getstate()
    for index, eta in enumerate(etas):
        child, other = Individual(np.full(400_000, 0.3)), Individual(np.full(400_000, -0.3))
        if operator == "sbx":
            cx_sbx(child, other, eta, -1, 1)
        else:
            mut_polynomial(child, eta, -1, 1, indpb=1)
        changed = child.genes[child.genes != np.float32(0.3)]
        density, edges = np.histogram(changed, 200, (-1, 1), density=True)
        handles += ax.plot((edges[1:] + edges[:-1]) / 2, density, **get_line_style(index))
    random.setstate(state)
    add_legend(ax, handles, [f"η = {eta:g}" for eta in etas], title=operator, loc="upper left")
    return ax
