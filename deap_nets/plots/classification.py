"""Figures of a classifier on the test rows or, if there are none, on the validation rows."""

import numpy as np
from matplotlib.axes import Axes

from deap_nets.data.arrays import Array
from deap_nets.errors import InputError
from deap_nets.plots.style import (
    RunSource,
    add_legend,
    get_class_labels,
    get_held_out_split,
    get_line_style,
    open_run,
    prepare_axes,
)
from deap_nets.runs.result import Result

MAX_CURVES, MAX_LABELED_CLASSES, MAX_ANNOTATED_CLASSES = 14, 40, 14


def roc(run: RunSource, *, ax: Axes | None = None) -> Axes:
    """Draw each class's one-versus-rest ROC curve. Of many classes, the worst 14 are labelled.

    Args:
        run: A `Result` or a run directory.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the run is not a finished classification run.
    """
    from sklearn.metrics import auc, roc_curve

    result = open_run(run)
    probabilities, labels, split = _get_held_out_predictions(result)
    present_labels = [label for label in np.unique(labels).tolist() if (labels != label).any()]
    points = {
        label: roc_curve(labels == label, probabilities[:, label])[:2] for label in present_labels
    }
    areas = {label: auc(*curve) for label, curve in points.items()}
    labeled = sorted(sorted(areas, key=areas.__getitem__)[:MAX_CURVES])
    ax = prepare_axes(ax, f"false positive rate ({split})", "true positive rate", (6.4, 5.0))
    for label in points.keys() - set(labeled):
        ax.plot(*points[label], color="0.85", lw=0.8)
    handles = [
        ax.plot(*points[label], **get_line_style(index))[0] for index, label in enumerate(labeled)
    ]
    names = get_class_labels(result)
    entries = [f"{names[label]} (AUC {areas[label]:.3f})" for label in labeled]
    add_legend(ax, handles, entries, loc="lower right", fontsize="small")
    return ax


def confusion(run: RunSource, *, ax: Axes | None = None) -> Axes:
    """Draw the confusion matrix.

    Args:
        run: A `Result` or a run directory.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If the run is not a finished classification run.
    """
    result = open_run(run)
    probabilities, labels, split = _get_held_out_predictions(result)
    names = get_class_labels(result)
    counts = np.zeros((len(names), len(names)), np.int32)
    np.add.at(counts, (labels, probabilities.argmax(axis=1)), 1)
    fractions = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    longest = max(map(len, names))
    side = min(9.0, 4.0 + 0.13 * len(names)) + 0.06 * longest
    ax = prepare_axes(ax, "predicted class", f"true class ({split})", (side + 1, side))
    image = ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="share of the true class", shrink=0.8)
    if len(names) <= MAX_LABELED_CLASSES:
        ax.set_xticks(range(len(names)), names, rotation=90 * (longest > 2), parse_math=False)
        ax.set_yticks(range(len(names)), names, parse_math=False)
    if len(names) <= MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(counts):
            color = "white" if fractions[row, column] > 0.55 else "black"
            ax.text(column, row, counts[row, column], ha="center", va="center", c=color, size=8)
    return ax


def _get_held_out_predictions(result: Result) -> tuple[Array, Array, str]:
    if "probabilities" not in result.arrays:
        raise InputError("This figure needs a classification run that has ended.")
    return result.arrays["probabilities"], result.arrays["labels"], get_held_out_split(result)
