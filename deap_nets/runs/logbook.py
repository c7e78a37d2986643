"""A DEAP logbook as arrays, and the columns that DEAP's statistics add to it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from deap import tools

from deap_nets.genomes.serialization import Arrays, encode_json

INTEGER_COLUMNS = ("generation", "evaluations")
LOGBOOK_KEYS = ("columns", "rows", "text_cells")


def pack_logbook(logbook: tools.Logbook) -> Arrays:
    """Return a logbook as arrays. A cell that a row lacks becomes NaN."""
    cells = [[row.get(name) for name in logbook.header] for row in logbook]
    texts = [{k: v for k, v in row.items() if isinstance(v, str)} for row in logbook]
    numbers = [[None if isinstance(cell, str) else cell for cell in row] for row in cells]
    arrays = {"columns": encode_json(logbook.header), "rows": np.array(numbers, float)}
    return arrays | ({"text_cells": encode_json(texts)} if any(texts) else {})


def unpack_logbook(saved: Arrays) -> tools.Logbook:
    """Invert `pack_logbook`."""
    logbook = tools.Logbook()
    logbook.header = json.loads(saved["columns"].tobytes())
    for numbers in saved["rows"].tolist():
        row = dict(zip(logbook.header, numbers, strict=True))
        logbook.record(**row | {name: int(row[name]) for name in INTEGER_COLUMNS})
    if "text_cells" in saved:
        for row, texts in zip(logbook, json.loads(saved["text_cells"].tobytes()), strict=True):
            row.update(texts)
    return logbook


def flatten_statistics(record: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Return the record of `Statistics` or `MultiStatistics` with one number in each column.

    >>> flatten_statistics({"fitness": {"min": (1, 2)}, "size": 3})
    {'fitness_min_0': 1.0, 'fitness_min_1': 2.0, 'size': 3.0}
    """
    columns: dict[str, float] = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            columns |= flatten_statistics(value, f"{prefix}{name}_")
        elif len(numbers := np.asarray(value, float).ravel().tolist()) == 1:
            columns[f"{prefix}{name}"] = numbers[0]
        else:
            columns |= {f"{prefix}{name}_{index}": each for index, each in enumerate(numbers)}
    return columns
