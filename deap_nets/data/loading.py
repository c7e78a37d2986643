"""`load_data`: from a name, a file, a directory or Python objects to a split data set."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from deap_nets.data import images, named, npz
from deap_nets.data.arrays import Array, to_features, to_numpy
from deap_nets.data.dataset import Dataset
from deap_nets.data.inputs import is_multi_input
from deap_nets.data.options import DataOptions
from deap_nets.data.split_plan import build_split_plan
from deap_nets.data.splitting import reorder_in_place
from deap_nets.data.targets import to_targets
from deap_nets.data.torch_sources import TORCH_SOURCES, read_torch_source
from deap_nets.data.transforms import MultiInputTransform, Pixels, Standardize
from deap_nets.errors import InputError
from deap_nets.options import validate_options
from deap_nets.system.memory import require_memory

DEFAULT_IMAGE_SIZE = 32


def load_data(source: Any = "digits", **options: Unpack[DataOptions]) -> Dataset:
    """Read a data set and split it into training, validation and test rows.

    >>> load_data("digits")
    Dataset(train=1079, validation=359, test=359, shape=(64,), classes=10)

    Args:
        source: A name (digits, mnist, fashion-mnist, cifar10); the path of a table, an .npz or a
            directory of images; a DataFrame; a torch Dataset or DataLoader; or a pair `(x, y)`,
            whose `x` may be a tuple or dict of inputs.
        **options: See `DataOptions`.

    Returns:
        The data set. Names, files and DataFrames are scaled by its `transform`. Arrays and tensors
        are not scaled.

    Raises:
        InputError: The source is invalid or ambiguous, or an option does not apply to it.
    """
    options = validate_data_options(options)
    _reject_unused_options(source, options)
    if isinstance(source, str | Path):
        is_named = source in named.NAMES
        data = _load_named(source, options) if is_named else _load_path(source, options)
        location = source if is_named else Path(source).expanduser().resolve()
        data.source = {"source": str(location), **options}
        return data
    data = _load_objects(source, options)
    has_indicators = isinstance(source, tuple | list) and len(np.shape(source[1])) == 2
    # Keep the source if a resumed run may have to load it with another task, since an earlier
    # version may have inferred the other one for whole numbers.
    if data.classes:
        task_may_differ = len(data.classes) > 4 and not isinstance(data.classes[0], str)
    else:
        task_may_differ = not data.train.y.frac().any()
    if data.transform.kind == "columns" or has_indicators or task_may_differ:
        data.in_memory = {"source": source, **options}
    return data


def validate_data_options(raw_options: Mapping[str, Any]) -> DataOptions:
    """Return the options in the form that JSON stores, or raise an error for an invalid one."""
    options = dict(raw_options)
    for name in ("target", "drop", "keep"):
        if options.get(name) is not None:
            options[name] = list(map(str, np.array(options[name], object).ravel()))
    for name in ("groups", "order_by"):
        if options.get(name) is not None:
            values = to_numpy(options[name])
            options[name] = _rank_values(values, name) if values.ndim else str(options[name])
    if isinstance(weights := options.get("class_weight"), Mapping):  # JSON has no NumPy scalars
        options["class_weight"] = {to_numpy(label).item(): weights[label] for label in weights}
    return validate_options(DataOptions, options)


def load_arrays(
    splits: dict[str, tuple[Array, Array]],
    options: DataOptions,
    transform: Pixels | Standardize | None = None,
    *,
    class_names: list[str] | None = None,
    shares_target_scale: bool = False,
) -> Dataset:
    """Split and scale arrays. The training inputs are overwritten.

    Args:
        splits: The `(x, y)` of "train", and of any other split that the source provides.
        options: The validated options of `load_data`.
        transform: The scaling. By default, it is fitted on the training rows.
        class_names: The display name of each integer label.
        shares_target_scale: Whether several targets have one offset and scale, as in format 1.
    """
    xs = {}
    for name, (x, _) in splits.items():
        keeps_dtype = x.dtype in (np.uint8, np.float64)
        xs[name] = to_features(x, f"x_{name}", x.dtype if keeps_dtype else np.float32).numpy()
    ys = {name: to_targets(y, len(xs[name]), f"y_{name}") for name, (_, y) in splits.items()}
    if class_names and ys["train"].dtype.kind != "f":
        options = {"task": "classification", **options}
    plan = build_split_plan(ys.pop("train"), options, ys)
    plan.target = replace(plan.target, names=class_names if plan.target.classes else None)
    plan.shares_target_scale = shares_target_scale
    reorder_in_place(xs["train"], plan.get_order())
    xs |= plan.slice_splits(xs["train"])
    transform = transform or infer_pixel_transform(xs["train"]) or Standardize.fit(xs["train"])
    scaled: dict[str, Any] = {}
    for name, x in xs.items():
        if isinstance(transform, Standardize) and x.dtype == np.float32 and name not in ys:
            transform.scale_into(x, x)
            scaled[name] = x
        else:
            scaled[name] = transform(x)
    return plan.build_dataset(scaled, transform, **ys)


def load_image_directory(directory: Path, options: DataOptions, crops: bool = False) -> Dataset:
    """Load the images in a subdirectory for each class. See `Pixels` for `crops`."""
    files, labels = images.find_labelled_images(directory)
    size = options.get("image_size", DEFAULT_IMAGE_SIZE)
    shape = (3, size, size)
    splits = {"train": (images.read_images(files, shape, crops), labels)}
    return load_arrays(splits, options, Pixels(shape=shape, image=shape, crops=crops))


def infer_pixel_transform(x: Array) -> Pixels | None:
    """Return the transform of uint8 images, with 1 or 3 channels first or last, or else None."""
    shape = (1, *x.shape[1:]) if x.ndim == 3 else x.shape[1:]
    if x.dtype != np.uint8 or len(shape) != 3:
        return None
    if x.ndim == 4 and shape[2] in (1, 3):
        shape = (shape[2], shape[0], shape[1])
    image = (shape[0], shape[1], shape[2])
    return Pixels(shape=shape, image=image, crops=False) if shape[0] in (1, 3) else None


def _rank_values(values: Array, option: str) -> list[int]:
    """Replace values of any sortable type by integers that have the same order."""
    try:
        if values.ndim != 1 or (values != values).any():
            raise TypeError("found a missing value or several dimensions")
        return np.unique(values, return_inverse=True)[1].tolist()
    except TypeError as error:
        raise InputError(f"{option} must hold one sortable value for each row: {error}.") from None


def _reject_unused_options(source: Any, options: DataOptions) -> None:
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    is_file = path is not None and source not in named.NAMES and not path.is_dir()
    is_frame = hasattr(source[0] if isinstance(source, tuple) and source else source, "columns")
    if is_frame or (path and is_file and path.suffix.lower() not in npz.SUFFIXES):
        inapplicable = {"image_size", "header"} if is_frame else {"image_size"}
    else:
        inapplicable = {"target", "drop", "keep", "header", "day_first", "decimal"}
        inapplicable |= set() if path and path.is_dir() else {"image_size"}
    if unused := sorted(inapplicable & options.keys()):
        raise InputError(f"The option {unused[0]} has no effect on this kind of data. Remove it.")


def _load_objects(source: Any, options: DataOptions) -> Dataset:
    if hasattr(source, "columns"):
        return _load_table(source, None, options)
    if isinstance(source, TORCH_SOURCES):
        source = read_torch_source(source)
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise InputError(
            "Expected a name, a path, a DataFrame, a torch Dataset or DataLoader, or a pair "
            f"(x, y), got {type(source).__name__}."
        )
    x, y = source
    if hasattr(x, "columns"):
        return _load_table(x, y, options)
    multi_input = MultiInputTransform.fit(x) if is_multi_input(x, y) else None
    x = (multi_input or to_features)(x).numpy()
    plan = build_split_plan(to_targets(y, len(x)), options)
    require_memory(x.nbytes, "Splitting x", "Pass ready splits to Dataset, which copies nothing.")
    data = plan.build_dataset(plan.copy_splits(x), None)
    return data.replace(transform=multi_input) if multi_input else data


def _load_named(name: Any, options: DataOptions) -> Dataset:
    if name == "digits":
        x, y, transform = named.read_digits()
        return load_arrays({"train": (x, y)}, options, transform)
    splits, class_names = named.read_torchvision(name)
    options = {"validation": named.VALIDATION_FRACTIONS[name], **options}
    return load_arrays(splits, options, class_names=None if name == "mnist" else class_names)


def _load_path(source: str | Path, options: DataOptions) -> Dataset:
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(
            f"{str(source)!r} is not a file or directory, nor a known data set: "
            f"{', '.join(named.NAMES)}."
        )
    if path.is_dir():
        return load_image_directory(path, options)
    if path.suffix.lower() not in npz.SUFFIXES:
        return _load_table(path, None, options)
    splits, class_names = npz.read_splits(path)
    return load_arrays(splits, options, class_names=class_names)


def _load_table(source: Any, y: Any, options: DataOptions) -> Dataset:
    from deap_nets.data.table_loading import load_table  # pandas is slow to import

    return load_table(source, y, options)
