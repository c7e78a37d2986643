"""Unprepared tables: scores beside a scikit-learn pipeline, and the time that loading takes.

python benchmarks/tables.py scores penguins.csv species iris.csv last
python benchmarks/tables.py loading
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from common import create_timer, print_table, time_alternately
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import deap_nets as dn
from deap_nets.data.splitting import split_rows


def score_pipeline(path: Path, target: str, data: dn.Dataset, seed: int) -> float:
    """Score scikit-learn on the test rows of `data`, from the raw file and all its columns."""
    x = pd.read_csv(path, header=None if data.transform.layouts else 0).rename(columns=str)
    positions = {"first": 0, "last": -1} | {str(n + 1): n for n in range(x.shape[1])}
    name = target if target in x and not data.transform.layouts else x.columns[positions[target]]
    x = x.dropna(subset=name)
    y = x.pop(name).to_numpy()
    rows = split_rows(y, {"validation": 0.2, "test": 0.2}, seed, stratify=bool(data.classes))
    if not np.allclose(data.target.encode(y[rows["test"]]), data.test.y):
        raise SystemExit(f"pandas reads other rows from {path} than load_data does.")
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    text = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=text
    )
    model = make_pipeline(columns, LogisticRegression(max_iter=2000) if data.classes else Ridge())
    model.fit(x.iloc[rows["train"]], y[rows["train"]])
    return model.score(x.iloc[rows["test"]], y[rows["test"]])


def compare_scores(path: Path, target: str, splits: int) -> list[object]:
    """Return the mean test scores of the default algorithm and of the pipeline, in points."""
    scores, baseline_scores = [], []
    for seed in range(splits):
        data = dn.load_data(path, target=target, split_seed=seed)
        result = dn.evolve("linear", data, progress=False)
        metric = "accuracy" if data.classes else "r2"
        scores.append(100 * result.metrics[f"test_{metric}"])
        baseline_scores.append(100 * score_pipeline(path, target, data, seed))
    differences = np.subtract(scores, baseline_scores)
    figures = [
        f"{value:.1f}"
        for value in (mean(scores), mean(baseline_scores), differences[0], differences.min())
    ]
    return [path.name, metric, *figures, len(result.predict(path))]


def write_orders(path: Path, rows: int, date_format: str) -> None:
    """Write six columns of numbers and two of text, 5% of them missing, a date and a label."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(50, 20, (rows, 6)).round(3), columns=[*"abcdef"])
    frame["town"] = rng.choice(["Oslo", "Köln", "Lyon", "Porto", "Graz"], rows)
    frame["plan"] = rng.choice(["free", "basic", "full"], rows)
    frame = frame.mask(rng.random(frame.shape) < 0.05)
    seconds = pd.Series(rng.integers(1.5e9, 1.7e9, rows))
    frame["ordered"] = pd.to_datetime(seconds, unit="s").dt.strftime(date_format)
    frame["label"] = rng.choice(["kept", "returned"], rows)
    frame.to_csv(path, index=False)


def time_loading() -> Iterator[list[object]]:
    """Time `load_data` and `read_csv`, with the dates left as text and parsed, in turns."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "orders.csv")
        for date_format in ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M"):
            for rows in (100_000, 1_000_000):
                write_orders(path, rows, date_format)
                dated = partial(pd.read_csv, parse_dates=["ordered"], date_format=date_format)
                readers = {"ours": dn.load_data, "pandas": pd.read_csv, "dated": dated}
                durations = time_alternately(
                    {k: create_timer(partial(read, path), 0) for k, read in readers.items()}
                )
                example = time.strftime(date_format, (2024, 12, 31, 23, 59, 0, 0, 1, 0))
                yield [
                    example,
                    rows,
                    *durations.values(),
                    *(durations["ours"] / durations[k] for k in ("pandas", "dated")),
                ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["scores", "loading"])
    parser.add_argument("tables", nargs="*", metavar="FILE TARGET")
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.benchmark == "loading":
        times = ["load_data, ms", "read_csv, ms", "with parse_dates, ms"]
        print_table(["Dates", "Rows", *times, "Ratio", "with parse_dates"], time_loading())
    else:
        pairs = zip(arguments.tables[::2], arguments.tables[1::2], strict=True)
        header = [
            "File",
            "Score",
            "deap_nets",
            "Pipeline",
            "Default split",
            "Worst split",
            "Predictions",
        ]
        print_table(
            header, (compare_scores(Path(file), target, arguments.splits) for file, target in pairs)
        )
