"""The tables of the gauntlet: those that scikit-learn and statsmodels ship, and generated ones.

`TUNING` shaped the defaults. `UNSEEN` was written once they were fixed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import datasets

Table = tuple[np.ndarray, np.ndarray]
Rng = np.random.Generator


def shipped(name: str) -> Callable[[Rng], Table]:
    return lambda _: getattr(datasets, f"load_{name}")(return_X_y=True)


def statsmodels(name: str, target: str, kind: type = float) -> Callable[[Rng], Table]:
    def load(_: Rng) -> Table:
        import statsmodels.api as sm

        frame = getattr(sm.datasets, name).load_pandas().data.select_dtypes("number").dropna()
        return frame.drop(columns=target).to_numpy(float), frame[target].to_numpy(kind)

    return load


def linear_rule(rng: Rng, x: Any, classes: int = 2, noise: float = 0.1) -> Any:
    """Label standardised columns by the largest of some noisy linear scores."""
    scores = x @ rng.normal(size=(x.shape[1], classes)) / x.shape[1] ** 0.5
    return (scores + noise * rng.normal(size=scores.shape)).argmax(axis=1)


def normal(rng: Rng, rows: int, columns: int, classes: int = 2) -> Table:
    x = rng.normal(size=(rows, columns))
    return x, linear_rule(rng, x, classes)


def income(rng: Rng) -> Table:
    money, age = rng.lognormal(10, 1, 3000), rng.integers(18, 80, 3000)
    text = np.eye(50)[rng.integers(50, size=(3000, 6))].reshape(3000, -1)
    return np.column_stack([money, age, text]), (money > 30_000) * 1


def mistyped(rng: Rng) -> Table:
    x = rng.normal(size=(2000, 20))
    y = (x[:, 0] > 0) * 1
    x[7, 0] = 9999
    return x, y


def among_flags(rng: Rng) -> Table:
    x = np.column_stack([rng.normal(size=3000), rng.integers(2, size=(3000, 299))])
    return x, (x[:, 0] > 0) * 1


def durations(rng: Rng) -> Table:
    start, duration = rng.uniform(0, 10_000, 2000), rng.uniform(0, 20, 2000)
    return np.column_stack([start, start + duration, rng.normal(size=(2000, 3))]), (
        duration > 10
    ) * 1


def spectra(rng: Rng) -> Table:
    channels, y = np.linspace(0, 1, 400), rng.integers(2, size=3000)
    bands = np.exp(-(((channels - rng.random((12, 1))) / 0.15) ** 2))
    peak = 0.02 * np.exp(-(((channels - 0.4) / 0.006) ** 2))
    return rng.normal(size=(3000, 12)) @ bands + y[:, None] * peak + rng.normal(
        0, 0.01, (3000, 400)
    ), y


def words(rng: Rng, rows: int, vocabulary: int, topics: int, length: int) -> Table:
    """Counts of words whose frequencies follow Zipf's law, and lean towards a topic."""
    odds = rng.lognormal(0, 0.6, (topics, vocabulary)) / np.arange(3, vocabulary + 3)
    y = rng.integers(topics, size=rows)
    return rng.poisson(length * odds[y] / odds[y].sum(axis=1, keepdims=True)), y


def clusters(rng: Rng, rows: int, columns: int, classes: int, spread: float) -> Table:
    y = np.arange(rows) % classes
    return spread * rng.normal(size=(classes, columns))[y] + rng.normal(size=(rows, columns)), y


def prices(rng: Rng) -> Table:
    x = rng.lognormal([5, 1, 3, 8, 0], 0.4, (1500, 5))
    return x, 50_000 + x @ [1200, 9000, -800, 12, 20_000] + rng.normal(0, 25_000, 1500)


def rings(rng: Rng) -> Table:
    x = rng.normal(size=(2000, 6))
    return x * [1, 1000, 0.01, 1, 5, 50], (np.hypot(x[:, 0], x[:, 1]) > 1.2) * 1


def sentinels(rng: Rng) -> Table:
    """One cell in a hundred holds -999, for a missing value."""
    x, y = normal(rng, 2500, 10)
    return np.where(rng.random(x.shape) < 0.01, -999, x), y


TUNING: dict[str, Callable[[Rng], Table]] = {
    "wine": shipped("wine"),
    "digits": shipped("digits"),
    "diabetes": shipped("diabetes"),
    "anes96": statsmodels("anes96", "vote", int),
    "income": income,
    "one mistyped cell": mistyped,
    "one among 299 flags": among_flags,
    "300 normal columns": partial(normal, rows=3000, columns=300),
    "durations": durations,
    "spectra": spectra,
    "2,000 words": partial(words, rows=1500, vocabulary=2000, topics=4, length=25),
    "100 classes": partial(clusters, rows=6000, columns=30, classes=100, spread=0.8),
    "prices": prices,
    "rings": rings,
    "sentinels": sentinels,
}


def heavy_tails(rng: Rng) -> Table:
    x = rng.standard_t(1.5, (3000, 15))
    return x, linear_rule(rng, x, 3)


def rare_class(rng: Rng) -> Table:
    y = rng.choice(3, 4000, p=[0.93, 0.05, 0.02])
    return rng.normal(size=(4000, 12)) + 3 * np.eye(3, 12)[y], y


def rare_flags(rng: Rng) -> Table:
    flags = rng.random((3000, 40)) < 0.015
    return np.column_stack([flags, rng.normal(size=(3000, 10))]), flags[:, :15].any(axis=1) * 1


def timestamps(rng: Rng) -> Table:
    x = rng.normal(size=(1500, 6))
    return x * [3e7, 1, 1e-4, 500, 0.1, 20] + [1.7e9, 0, 0.01, -4000, 37, 0], linear_rule(rng, x, 4)


def tiny_targets(rng: Rng) -> Table:
    x = rng.normal(size=(1200, 25)) @ rng.normal(size=(25, 25))
    return x, 1e-3 + 1e-6 * (x @ rng.normal(size=25) + 5 * rng.normal(size=1200))


def price_and_rate(rng: Rng) -> Table:
    x = rng.normal(size=(1000, 8))
    scores = x @ rng.normal(size=(8, 2)) + 0.5 * rng.normal(size=(1000, 2))
    return x, scores * [4e7, 0.004] + [5e8, 0.03]


def friedman(rng: Rng) -> Table:
    return datasets.make_friedman1(2000, noise=1, random_state=int(rng.integers(2**31)))


UNSEEN: dict[str, Callable[[Rng], Table]] = {
    "iris": shipped("iris"),
    "breast cancer": shipped("breast_cancer"),
    "fair": statsmodels("fair", "rate_marriage", int),
    "modechoice": statsmodels("modechoice", "choice", int),
    "randhie": statsmodels("randhie", "mdvis"),
    "star98": statsmodels("star98", "PCTAF"),
    "heavy tails": heavy_tails,
    "rare class": rare_class,
    "rare flags": rare_flags,
    "timestamps": timestamps,
    "5,000 columns": partial(clusters, rows=1000, columns=5000, classes=3, spread=0.07),
    "5,000 words": partial(words, rows=1500, vocabulary=5000, topics=2, length=40),
    "tiny targets": tiny_targets,
    "a price and a rate": price_and_rate,
    "friedman": friedman,
}
