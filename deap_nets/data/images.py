"""Image files of any size and colour mode, and directories of them."""

import warnings
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from deap_nets.data.arrays import Array
from deap_nets.errors import InputError
from deap_nets.system.memory import require_memory

ImageSource = str | Path | Image.Image
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
SUFFIXES |= {".tif", ".tiff", ".webp"}


def is_image(path: Path) -> bool:
    """Return whether the file's suffix is that of an image."""
    return path.suffix.lower() in SUFFIXES


def find_images(path: Path) -> list[Path]:
    """Return the image at `path`, or those below it in a fixed order, ignoring stray files."""
    if not path.is_dir():
        return [path]
    if files := _find_images_recursively(path):
        return files
    raise InputError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))}).")


def find_labelled_images(directory: Path) -> tuple[list[Path], Array]:
    """Return the images in each subdirectory, and the subdirectory's name as their label."""
    found = {
        subdirectory.name: _find_images_recursively(subdirectory)
        for subdirectory in sorted(directory.iterdir())
        if _is_visible(subdirectory)
    }
    classes = [name for name, files in found.items() if files]
    if len(classes) < 2:
        raise InputError(
            f"{directory} needs a subdirectory of images for each of at least two classes."
        )
    if {"train", "test", "val", "valid", "validation"} >= set(map(str.lower, classes)):
        raise InputError(
            f"The subdirectories of {directory} ({', '.join(classes)}) look like splits, not "
            "classes. Pass the directory that holds a subdirectory for each class."
        )
    labels = [name for name in classes for _ in found[name]]
    return [file for name in classes for file in found[name]], np.array(labels)


def read_images(
    sources: Sequence[ImageSource], shape: tuple[int, int, int], crops: bool = False
) -> Array:
    """Return uint8 pixels, channels last, of each image resized to `shape`.

    With `crops`, the centre that has the aspect ratio of `shape` is resized.
    """
    channels, height, width = shape
    require_memory(
        len(sources) * prod(shape) * 9,
        f"Reading {len(sources):,} images at {width} x {height}",
        "Choose a smaller image size.",
    )
    pixels = np.empty((len(sources), height, width, channels), np.uint8)
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        for row, source in zip(pixels, sources, strict=True):
            try:
                with _open_image(source) as image:
                    row[:] = _resize_image(image, (width, height), channels, crops).reshape(
                        row.shape
                    )
            except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
                limit = f"{Image.MAX_IMAGE_PIXELS:,}"
                raise InputError(f"{source} has more than {limit} pixels. Shrink it.") from error
            except (OSError, SyntaxError, ValueError) as error:
                raise InputError(f"Cannot read the image {source}: {error}") from error
    return pixels


def _open_image(source: ImageSource) -> Image.Image:
    return source.copy() if isinstance(source, Image.Image) else Image.open(source)


def _resize_image(image: Image.Image, size: tuple[int, int], channels: int, crops: bool) -> Array:
    image.draft(None, (4 * max(size), 4 * max(size)))  # a large JPEG decodes faster when shrunk
    has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow clips deep values instead of scaling them
        image = Image.fromarray(_scale_to_uint8(np.asarray(image), has_16_bits))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(ImageOps.fit(image, size) if crops else image.resize(size))


def _scale_to_uint8(pixels: Array, has_16_bits: bool) -> Array:
    """Scale 16-bit or 32-bit pixels. The white level of 32-bit pixels follows from their range."""
    if has_16_bits:
        return (pixels >> 8).astype(np.uint8)
    low, high = pixels.min(), pixels.max()
    for white in (1, 255, 65535) if pixels.dtype.kind == "f" else (255, 65535):
        overshoot = white / 10  # resampling can exceed the white level
        is_visible = white == 1 or high == 0 or high >= white / 32
        if is_visible and -overshoot <= low and high <= white + overshoot:
            scaled = pixels * 255 + 0.5 if white == 1 else pixels // ((white + 1) // 256)
            return scaled.clip(0, 255).astype(np.uint8)
    raise ValueError(
        f"its 32-bit values, from {low:g} to {high:g}, do not show which is white. "
        "Save it with 8 or 16 bits, or as floats from 0 to 1."
    )


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def _find_images_recursively(directory: Path) -> list[Path]:
    if not directory.is_dir():
        return []
    files = []
    for path in filter(_is_visible, sorted(directory.iterdir())):
        files += [path] if path.is_file() and is_image(path) else _find_images_recursively(path)
    return files
