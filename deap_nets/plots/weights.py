"""The first layer's weights as images: one for each class of an output layer, else each unit."""

from math import ceil, isqrt, prod

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from deap_nets.data.arrays import Array
from deap_nets.data.transforms import Pixels
from deap_nets.errors import InputError
from deap_nets.plots.style import (
    RunSource,
    create_figure,
    draw_off_screen,
    get_class_labels,
    open_run,
)
from deap_nets.runs.result import Result

COLUMNS = 5
MAX_FRAMES = 40
# The colour scale ends at this quantile, since a rarely lit pixel may get a very large weight.
COLOR_QUANTILE = 0.995


def weights(run: RunSource, *, shape: tuple[int, ...] | None = None) -> Figure:
    """Draw the first evolved layer of the returned model, with an image for each unit.

    Args:
        run: A `Result` or a run directory.
        shape: The image shape of one unit's weights. The default is the shape of the inputs, or a
            square if they are flat.

    Returns:
        The figure.

    Raises:
        InputError: If the run kept no weights, or they do not fit `shape`.
    """
    result = open_run(run)
    weight_images = _get_weight_images(result, "weights", shape)
    return _draw_image_grid(result, weight_images, _compute_color_limit(weight_images))[0]


def weights_animation(run: RunSource, *, shape: tuple[int, ...] | None = None) -> FuncAnimation:
    """Animate the images of `weights` over the generations.

    Args:
        run: A `Result` or a run directory.
        shape: The image shape of one unit's weights. The default is the shape of the inputs, or a
            square if they are flat.

    Returns:
        The animation. Show it with `to_jshtml()`, or call `save("weights.gif")`.

    Raises:
        InputError: If the run kept no weights, or they do not fit `shape`.
    """
    result = open_run(run)
    frames = _get_weight_images(result, "frames", shape)
    chosen = np.unique(np.linspace(0, len(frames) - 1, MAX_FRAMES).round().astype(int))
    limit = _compute_color_limit(frames[-1])
    with draw_off_screen():
        figure, images = _draw_image_grid(result, frames[0], limit)
    title = figure.suptitle("generation 0")
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # laying out every frame would take most of the time

    def show(frame: int) -> list[AxesImage]:
        title.set_text(f"generation {result.arrays['frame_generations'][frame]:,}")
        for image, weight_image in zip(images, frames[frame], strict=True):
            image.set_data(_to_display_values(weight_image, limit))
        return images

    return FuncAnimation(figure, show, frames=chosen.tolist(), interval=150)


def find_image_shape(result: Result) -> tuple[int, ...] | None:
    """Return the channels, height and width that one unit's weights form, if that is known."""
    if "weights" not in result.arrays or "backbone" in result.settings or result.transform is None:
        return None
    unit_shape, rows = result.arrays["weights"].shape[1:], result.transform.shape
    image = result.transform.image if isinstance(result.transform, Pixels) else (1, *rows)[-3:]
    if len(unit_shape) != 3 and _get_matrix_names(result)[:1] not in ([], result.evolved[:1]):
        return None  # a later layer reads units, not pixels
    shape = unit_shape if len(unit_shape) == 3 else image
    return shape if len(shape) == 3 and prod(shape) == prod(unit_shape) else None


def _get_matrix_names(result: Result) -> list[str]:
    """Return the names of the weight matrices and kernels, if the model could be rebuilt."""
    if isinstance(result.network, InputError):
        return []
    return [name for name, tensor in result.model.named_parameters() if tensor.ndim > 1]


def _rows_are_classes(result: Result) -> bool:
    """Return whether the first evolved layer, which is drawn, is the output layer."""
    drawn = result.evolved[0]
    if result.target is None or _get_matrix_names(result)[-1:] != [drawn]:
        return False
    return len(result.model.get_parameter(drawn)) == len(result.classes or ())


def _get_weight_images(result: Result, name: str, shape: tuple[int, ...] | None) -> Array:
    """Return weights whose last three axes are height, width and one or three colours."""
    if name not in result.arrays:
        raise InputError(
            "This run kept no weights to draw: it has not ended, or they are too many."
        )
    unit_shape = result.arrays["weights"].shape[1:]
    side = isqrt(prod(unit_shape))
    shape = (1, *(shape or find_image_shape(result) or (side, side)))[-3:]
    if prod(shape) != prod(unit_shape):
        raise InputError(
            f"A unit's {prod(unit_shape)} weights form no image. Pass shape=(height, width)."
        )
    values = result.arrays[name]
    planes = np.moveaxis(values.reshape(*values.shape[: -len(unit_shape)], *shape), -3, -1)
    return planes if shape[0] == 3 else planes.mean(axis=-1, keepdims=True)


def _compute_color_limit(weight_images: Array) -> float:
    magnitudes = np.abs(weight_images[weight_images != 0])
    return float(np.quantile(magnitudes, COLOR_QUANTILE)) if magnitudes.size else 0.0


def _to_display_values(weight_image: Array, limit: float) -> Array:
    is_color = weight_image.shape[-1] == 3
    return (0.5 + weight_image / (limit or 1)).clip(0, 1) if is_color else weight_image[..., 0]


def _draw_image_grid(
    result: Result, weight_images: Array, limit: float
) -> tuple[Figure, list[AxesImage]]:
    units = [f"unit {number}" for number in range(len(weight_images))]
    names = get_class_labels(result) if _rows_are_classes(result) else units
    columns = min(COLUMNS, len(weight_images))
    rows = ceil(len(weight_images) / columns)
    width = max(1.5, 0.08 * max(map(len, names)))
    figure, images = create_figure((width * columns + 1, 1.7 * rows + 0.3)), []
    for index, (weight_image, name) in enumerate(zip(weight_images, names, strict=False), start=1):
        ax = figure.add_subplot(rows, columns, index, xticks=[], yticks=[])
        ax.set_title(name, size=9, parse_math=False)
        images.append(
            ax.imshow(
                _to_display_values(weight_image, limit), cmap="RdBu_r", vmin=-limit, vmax=limit
            )
        )
    if weight_images.shape[-1] == 1:
        figure.colorbar(images[0], ax=figure.axes, label="weight", shrink=0.85, extend="both")
    return figure, images
