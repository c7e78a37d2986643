"""`deap-nets predict`."""

import csv
import io
import sys
from pathlib import Path
from typing import Any

import deap_nets as dn
from deap_nets.cli.train import Switch
from deap_nets.errors import InputError
from deap_nets.system.spreadsheets import escape_formula


def predict(run_directory: Path, source: Path, /, *, trust: Switch = False) -> None:
    """Print a CSV with the label, and each class's probability, for each input.

    Parameters
    ----------
    run_directory
        The run directory.
    source
        Raw inputs: a table, an .npz or .npy, an image or a directory of images.
    trust
        Import the package.module:factory that the run names.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    from deap_nets.data import images  # torch is slow to import
    from deap_nets.runs.result import DirectResult

    result = dn.load_run(run_directory, trust=trust)
    if isinstance(result, DirectResult):
        raise InputError(
            f"The run in {run_directory} was not trained on data. Use play, or Python."
        )
    outputs = result.scores(source)
    columns: dict[str, Any] = {}
    if source.is_dir() or images.is_image(source):
        columns["file"] = list(map(str, images.find_images(source)))
    predictions = result.target.decode(outputs)
    if predictions.ndim == 1:
        columns["label"] = predictions.tolist()
    else:
        numbers = predictions.reshape(len(predictions), -1).T.tolist()
        names = result.target.names or map(str, range(len(numbers)))
        columns |= {f"label_{name}": column for name, column in zip(names, numbers, strict=True)}
    if result.classes:
        probabilities = result.target.compute_probabilities(outputs).T.tolist()
        for label, column in zip(result.classes, probabilities, strict=True):
            columns[f"p_{label}"] = map("{:.6g}".format, column)
    for name in columns.keys() & {"file", "label"}:
        columns[name] = map(escape_formula, columns[name])
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may not cover the labels
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
