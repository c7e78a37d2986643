"""The gauntlet: default settings beside scikit-learn's model of the same shape, on raw tables.

A cell is our test accuracy or R² minus scikit-learn's, in points. Can be stopped and continued.
"""

import argparse
import warnings
from functools import partial
from statistics import mean, median

import numpy as np
from common import load_or_compute, print_table
from gauntlet_tables import TUNING, UNSEEN
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import deap_nets as dn

TABLES = TUNING | UNSEEN
METHODS = ("default", "ga", "es", "memetic", "adam", "estimator")
# One row of a small table is worth several points, so those are split several times.
SMALL_ROWS, SMALL_SPLITS = 600, 3


def reference(model: str, has_classes: bool) -> object:
    mlp = {"hidden_layer_sizes": (64,), "random_state": 0}
    if has_classes:
        last = LogisticRegression(max_iter=1000) if model == "linear" else MLPClassifier(**mlp)
    else:
        regressor = Ridge() if model == "linear" else MLPRegressor(**mlp)
        last = TransformedTargetRegressor(regressor, transformer=StandardScaler())
    return make_pipeline(StandardScaler(), last)


def score(method: str, model: str, data: dn.Dataset) -> float:
    """Every method gets the same training rows. Only `evolve` also reads the validation rows."""
    if method in ("scikit-learn", "estimator"):
        ours = dn.EvolutionaryClassifier if data.classes else dn.EvolutionaryRegressor
        is_ours = method == "estimator"
        fitter = ours(model, random_state=0) if is_ours else reference(model, bool(data.classes))
        train, test = ([part.double().numpy() for part in s] for s in (data.train, data.test))
        return float(fitter.fit(*train).score(*test))
    options = {} if method == "default" else {"algorithm": method}
    metrics = dn.evolve(model, data, progress=False, **options).metrics
    return metrics["test_accuracy" if data.classes else "test_r2"]


def mean_score(method: str, model: str, table: str) -> float:
    x, y = TABLES[table](np.random.default_rng(0))
    task = "regression" if y.dtype.kind == "f" else "classification"
    splits = range(SMALL_SPLITS if len(x) < SMALL_ROWS else 1)
    return mean(score(method, model, dn.load_data((x, y), task=task, split_seed=n)) for n in splits)


def points(method: str, model: str, table: str) -> float:
    name = f"defaults/{model}/{method}/{table}"
    return 100 * load_or_compute(name, partial(mean_score, method, model, table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["linear", "mlp"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    for model in arguments.models:
        gaps = []

        def row(table: str, model: str = model, gaps: list = gaps) -> list[str]:
            theirs = points("scikit-learn", model, table)
            gaps.append([points(method, model, table) - theirs for method in arguments.methods])
            name = table + ("*" if table in UNSEEN else "")
            return [name, f"{theirs:.1f}", *(f"{gap:+.1f}" for gap in gaps[-1])]

        print_table([model, "scikit-learn", *arguments.methods], map(row, arguments.tables))
        for name, summary in (("median", median), ("worst", min)):
            cells = (f"{summary(column):+.1f}" for column in zip(*gaps, strict=True))
            print(f"| **{name}** | | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
