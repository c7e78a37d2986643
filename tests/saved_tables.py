"""The data of the run directories in fixtures/format-1-tables and fixtures/format-2-tables.

Versions 0.2.0 and 0.3.0 wrote those directories. Never regenerate them.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import deap_nets as dn

INDEX = np.arange(100)
X = np.sin(np.arange(200.0).reshape(100, 2) ** 2).round(3)
IS_POSITIVE = (X[:, 0] > 0) * 1
PRICES = 100 + 5 * (INDEX * INDEX % 97 % 40)
COUNTS = np.repeat(range(8), [8, 20, 27, 22, 13, 6, 3, 1])
TARGET_PAIRS = X * [1000, 0.01]
FRAME = pd.DataFrame(
    {"id": INDEX + 1, "a": X[:, 0], "day": [f"2024-01-{n % 9 + 1:02}" for n in INDEX]}
)
FEATURES = FRAME[["a"]]
DATE_INDEXED = FEATURES.assign(target=X[:, 1]).set_index(
    pd.date_range("2024-01-01", periods=100, name="date")
)


def _format_csv(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def _cycle_values(*values):
    return np.array(values)[INDEX % len(values)]


_CSV_TEXTS = {
    "labels": _format_csv(
        FRAME.assign(region=_cycle_values("NA", "EU"), label=_cycle_values("NA", "x", "y"))
    ),
    "prices": _format_csv(FRAME.assign(target=PRICES)),
    "fractions": _format_csv(
        FRAME.assign(day=_cycle_values("01/02/2024", "03/02/2024"), target=X[:, 1])
    ),
    "headerless": _format_csv(
        pd.DataFrame({"a": X[:, 1], "b": _cycle_values("p", "q")}), header=False
    ),
    "ticks": "a,b,label\n" + "".join(f"{n},{'✓✗'[n % 2]},{n % 2}\n" for n in range(6)),
    "quotes": "a\tb\tlabel\n"
    + "".join(f"{X[n, 0]}\t{chr(34) * (n in (20, 50))}w\t{IS_POSITIVE[n]}\n" for n in INDEX),
    "single-quotes": "".join(f"'{'xyz'[n % 3]}','{n % 4}','{'ab'[n % 2]}'\n" for n in INDEX),
    "named-target": _format_csv(FEATURES.assign(dose=INDEX, day=INDEX % 3)),
    "patients": _format_csv(
        FEATURES.assign(
            date=45292 + 7 * INDEX + INDEX % 5,
            patient_id=[f"p{n % 25}" for n in INDEX],
            label=INDEX % 25 % 2,
        )
    ),
}
_OPTIONS = {
    "headerless": {"target": "p"},
    "single-quotes": {"target": "last"},
    "named-target": {"target": "day"},
}
_ARCHIVES = {
    "archive": (X, TARGET_PAIRS),
    "archive-counts": (X, COUNTS),
    "sequences": (np.stack([X, X[::-1]], axis=1) * [1000, 0.01], COUNTS),
}
_OBJECTS = {
    "frame": FRAME.assign(day=pd.to_datetime(FRAME.day), on=INDEX % 3 == 0, label=IS_POSITIVE == 1),
    "frame-and-targets": (FRAME, TARGET_PAIRS),
    "arrays": (X, COUNTS),
    "date-index": DATE_INDEXED,
}


def create_source(name, directory: Path):
    """Return the data to resume with, the raw inputs, and the run's `load_data` options."""
    if name in _CSV_TEXTS:
        (directory / "t.csv").write_bytes(_CSV_TEXTS[name].encode())
        return directory / "t.csv", directory / "t.csv", _OPTIONS.get(name, {})
    if name in _ARCHIVES:
        x, y = _ARCHIVES[name]
        np.savez(directory / "t.npz", x=x, y=y)
        return directory / "t.npz", x, {}
    if name == "wide-images":
        for index, pixels in enumerate((127 * X + 128).astype(np.uint8).reshape(10, 2, 10)):
            (class_directory := directory / "images" / "ab"[index % 2]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(pixels).save(class_directory / f"{index}.png")
        return directory / "images", directory / "images", {"image_size": 2}
    if name == "splits":
        splits = {"train": (X[::2], COUNTS[::2]), "validation": (X[1::2], COUNTS[1::2])}
        return dn.Dataset(**splits, task="regression"), X, {}
    source = _OBJECTS[name]
    options = {"task": "regression"} if name == "arrays" else {}
    return dn.load_data(source, **options), source[0] if isinstance(source, tuple) else source, {}
