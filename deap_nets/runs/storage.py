"""A result in a run directory: writing it, and opening it again."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from pydantic import TypeAdapter
from torch import nn

from deap_nets.data.targets import Target
from deap_nets.data.transforms import Transform
from deap_nets.errors import InputError
from deap_nets.forward.copying import copy_module
from deap_nets.genomes.individual import read_genes
from deap_nets.models import named as models
from deap_nets.runs import architecture
from deap_nets.runs.directory import (
    CHECKPOINT,
    CONFIG,
    EXTRAS,
    FRONT,
    FROZEN,
    HISTORY,
    METRICS,
    MODEL,
    RunDirectory,
)
from deap_nets.runs.front import Front, Member
from deap_nets.runs.logbook import LOGBOOK_KEYS, pack_logbook, unpack_logbook
from deap_nets.runs.result import DirectResult, Result
from deap_nets.runs.setups.backbone import join_parts
from deap_nets.system.devices import seed_torch_temporarily
from deap_nets.system.randomness import GLOBAL_RNG_LOCK

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def save_result(directory: RunDirectory, result: Result) -> None:
    """Write a run's outcome. The metrics go last, and so mark the other files as complete."""
    directory.write_model(result.model)
    directory.write_table(HISTORY, result.logbook)
    arrays = result.arrays | pack_logbook(result.logbook)
    header: dict[str, Any] = {"stopped": result.stopped, "front": None}
    if front := result.front:
        directory.write_table(FRONT, front.rows())
        arrays["front"] = np.stack(list(map(read_genes, front)))
        members = [[each.fitness.values, each.validation] for each in front]
        weights = front[0].fitness.weights
        header["front"] = {"objectives": front.objectives, "weights": weights, "members": members}
    directory.write_arrays(EXTRAS, arrays, header)
    directory.write_json(METRICS, result.metrics)


def load_run(
    path: str | Path,
    *,
    model: nn.Module | None = None,
    backbone: nn.Module | None = None,
    trust: bool = False,
) -> Result:
    """Open a run directory, finished or not.

    A model made of stock layers is rebuilt from config.json, and no code that it names is run.

    Args:
        path: The run directory.
        model: Any instance of the model, if it is a class of your own. It is not modified.
        backbone: The same for the backbone.
        trust: Import the "package.module:factory" that the run was trained with.

    Returns:
        The result, with the best model so far.

    Raises:
        InputError: The directory holds no run, or its config or model is damaged.
    """
    directory = RunDirectory(path)
    config = directory.read_config()
    with directory.reading(CONFIG):
        network: nn.Module | InputError
        try:
            network = join_parts(*load_model_parts(directory, config, model, backbone, trust))
        except NeedsCodeError as error:  # the history and the figures do without the model
            network = error
        direct = partial(DirectResult, is_policy="policy" in config)
        result = (direct if "simulator" in config else Result)(
            network=network,
            evolved=config["model"]["evolved"],
            transform=TypeAdapter(Transform).validate_python(config["transform"]),
            target=Target(**config["target"]),
            settings=config["settings"],
            origin=config["origin"],
            folder=directory.path,
            **{name: config[name] for name in ("link", "task", "notes") if name in config},
        )
    if directory.has(METRICS):
        _read_optional_file(_read_metrics, METRICS, directory, result)
        _read_optional_file(_read_extras, EXTRAS, directory, result)
    if not result.logbook:
        _read_optional_file(_read_history, CHECKPOINT, directory, result)
    return result


def _read_optional_file(
    read: Callable[[RunDirectory, Result], None], name: str, directory: RunDirectory, result: Result
) -> None:
    """Read a file that prediction does not need. If it is damaged, only warn."""
    try:
        with directory.reading(name):
            if directory.has(name):
                read(directory, result)
    except InputError as error:
        warnings.warn(f"{error}. The run opens without that file.", stacklevel=3)


def _read_metrics(directory: RunDirectory, result: Result) -> None:
    saved = dict(directory.read_json(METRICS))
    for key in (*saved, "seconds", "evaluations", "generations"):
        if not isinstance(saved[key], int | float | None):
            raise ValueError(f"{key} is not a number")
    result.metrics = {key: np.nan if value is None else value for key, value in saved.items()}


def _read_extras(directory: RunDirectory, result: Result) -> None:
    arrays, header = directory.read_arrays(EXTRAS)
    result.stopped, result.logbook = header["stopped"], unpack_logbook(arrays)
    arrays = {key: array for key, array in arrays.items() if key not in LOGBOOK_KEYS}
    if front := header["front"]:
        saved = zip(arrays.pop("front"), front["members"], strict=True)
        members = [Member.create(genes, front["weights"], *scores) for genes, scores in saved]
        result.front = Front(members, front["objectives"])
    result.arrays = arrays


def _read_history(directory: RunDirectory, result: Result) -> None:
    result.logbook = unpack_logbook(directory.read_arrays(CHECKPOINT)[0])


class NeedsCodeError(InputError):
    """The saved model has code of its own, which the user has not supplied or allowed."""


def load_model_parts(
    directory: RunDirectory,
    config: Mapping[str, Any],
    head: nn.Module | None,
    backbone: nn.Module | None,
    trust: bool,
) -> tuple[nn.Module | None, nn.Module]:
    """Return the saved backbone, if there is one, and the saved head, with their weights."""
    saved, name = config["model"], config["origin"]["model"]
    with GLOBAL_RNG_LOCK, seed_torch_temporarily(0), directory.reading(CONFIG):
        if "backbone" in saved:
            if backbone is None and saved["backbone"] is None:
                raise NeedsCodeError(
                    "This run's backbone has code of its own. Pass it as backbone."
                )
            backbone = (
                architecture.rebuild_module(saved["backbone"])
                if backbone is None
                else copy_module(backbone)
            )
        else:
            backbone = None
        if head is not None:
            head = copy_module(head)
        elif saved["head"]:
            head = architecture.rebuild_module(saved["head"])
        elif ":" not in name:
            raise NeedsCodeError(
                f"This run's model, {name}, has code of its own. "
                "In Python, pass an instance of it as model."
            )
        elif not trust:
            raise NeedsCodeError(
                f"Building this run's model would import and run {name!r}. "
                "If you trust that code, pass --trust (trust=True)."
            )
        else:
            head = models.import_model(name)
        if "policy" in config:
            from deap_nets.problems.control.policy import Policy

            network = head.network if isinstance(head, Policy) else head
            head = Policy.from_config(network, config["policy"])
    network = join_parts(backbone, head).eval()
    try:
        _load_saved_weights(network, directory)
    except InputError as error:
        raise InputError(f"{error} Either it is damaged, or the model in {CONFIG} is.") from error
    parameters = dict(network.named_parameters(remove_duplicate=False))
    if missing := [key for key in saved["evolved"] if key not in parameters]:
        raise InputError(
            f"{directory.path / CONFIG} is damaged at model.evolved: the model has no {missing[0]}."
        )
    for key, parameter in network.named_parameters():
        parameter.requires_grad_(key not in saved["frozen"])
    return backbone, head


def _load_saved_weights(network: nn.Module, directory: RunDirectory) -> None:
    """Give the network the saved weights, in the floating-point types that they were saved in."""
    tensors = network.state_dict(keep_vars=True)
    for name in filter(directory.has, (FROZEN, MODEL)):
        with directory.reading(name) as path, safetensors.safe_open(path, "pt") as file:
            for key in tensors.keys() & file.keys():
                dtype = _FLOAT_DTYPES.get(file.get_slice(key).get_dtype())
                if dtype and dtype != tensors[key].dtype and not nn.parameter.is_lazy(tensors[key]):
                    tensors[key].data = tensors[key].to(dtype)
    names = (FROZEN, MODEL) if directory.has(FROZEN) else (MODEL,)
    models.load_weights(network, *(directory.path / name for name in names))
