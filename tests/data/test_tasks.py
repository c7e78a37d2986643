"""Whole-number targets: class codes, measurements, and those that could be either."""

import numpy as np
import pandas as pd
import pytest

import deap_nets as dn


def draw_classes(rng, sizes, rows):
    return rng.choice(len(sizes), rows, p=np.divide(sizes, np.sum(sizes)))


def infer_task(y, name="target"):
    """Return the task that `load_data` infers, or None if it asks for one."""
    frame = pd.DataFrame({"a": np.linspace(0, 1, len(y)), name: y})
    try:
        return "classification" if dn.load_data(frame, target=name).classes else "regression"
    except dn.InputError as error:
        if "--task" not in str(error):
            raise
        return None


CLASSES = {
    "0 to 99": lambda rng: rng.integers(0, 100, 2000),
    "1 to 100": lambda rng: rng.integers(1, 101, 5000),
    "100 in turn": lambda rng: np.arange(1050) % 100,
    "three, one rare": lambda rng: draw_classes(rng, [100, 50, 1], 1000),
    "sparse codes": lambda rng: rng.choice([3, 5, 8, 200, 404, 500], 200),
    "floats": lambda rng: rng.integers(0, 10, 200).astype(float),
}
MEASUREMENTS = {
    "prices": lambda rng: rng.lognormal(12, 0.5, 500).astype(int),
    "round prices": lambda rng: 1000 * rng.normal(300, 40, 2000).astype(int),
    "skewed counts": lambda rng: rng.negative_binomial(1, 0.08, 2000),
    "temperatures": lambda rng: rng.normal(5, 10, 2000).round().astype(int),
    "floats": lambda rng: rng.integers(18, 80, 1000).astype(float),
}
AMBIGUOUS = {
    "postcodes": lambda rng: rng.choice(rng.integers(10_000, 99_999, 40), 2000),
    "100 by frequency": lambda rng: draw_classes(rng, 0.97 ** np.arange(100), 10_000),
    "100 imbalanced": lambda rng: draw_classes(rng, rng.lognormal(size=100), 5000),
    "10 by frequency": lambda rng: draw_classes(rng, 0.6 ** np.arange(10), 12_000),
    "ratings": lambda rng: 1 + draw_classes(rng, [30, 40, 20, 5, 2], 300),
    "few prices": lambda rng: rng.integers(100, 900, 15),
    "visits": lambda rng: rng.poisson(3, 1000),
    "ages": lambda rng: rng.integers(18, 80, 2000),
}


@pytest.mark.parametrize(
    ("generate", "task"),
    [
        pytest.param(generate, task, id=f"{task}: {name}")
        for task, cases in {
            "classification": CLASSES,
            "regression": MEASUREMENTS,
            None: AMBIGUOUS,
        }.items()
        for name, generate in cases.items()
    ],
)
def test_whole_numbers_determine_the_task_or_are_refused(generate, task):
    assert [infer_task(generate(np.random.default_rng(seed))) for seed in range(3)] == [task] * 3


@pytest.mark.parametrize(
    ("name", "generate", "expected"),
    [
        ("lines_of_code", lambda rng: rng.normal(300, 40, 1000).astype(int), "regression"),
        ("type_of_sale", lambda rng: rng.integers(0, 6, 1000), "classification"),
        ("day", lambda rng: rng.integers(1, 4, 1000), "classification"),
        ("label", MEASUREMENTS["prices"], "regression"),
        ("source_code", MEASUREMENTS["round prices"], None),
        ("price", CLASSES["sparse codes"], None),
        ("numVisits", AMBIGUOUS["visits"], "regression"),
        ("age", AMBIGUOUS["ages"], "regression"),
        ("zip_code", AMBIGUOUS["postcodes"], "classification"),
        ("label", AMBIGUOUS["100 imbalanced"], "classification"),
        ("lines_of_code", AMBIGUOUS["visits"], None),
    ],
)
def test_a_targets_name_never_overrides_its_values(name, generate, expected):
    assert infer_task(generate(np.random.default_rng(0)), name) == expected


@pytest.mark.parametrize("kind", ["arrays", "splits", "frame", "csv", "npz"])
def test_every_source_infers_alike_and_obeys_task(kind, tmp_path):
    rng = np.random.default_rng(0)

    def load(y, **options):
        x = rng.normal(size=(len(y), 1))
        frame = pd.DataFrame({"a": x[:, 0], "target": y})
        frame.to_csv(tmp_path / "t.csv", index=False)
        np.savez(tmp_path / "t.npz", x=x, y=y)
        if kind == "splits":
            return dn.Dataset(train=(x[99:], y[99:]), validation=(x[:99], y[:99]), **options)
        source = {"arrays": (x, y), "frame": frame}.get(kind, tmp_path / f"t.{kind}")
        return dn.load_data(source, **options)

    counts, codes = MEASUREMENTS["skewed counts"](rng), CLASSES["0 to 99"](rng)
    assert load(counts).classes is load(codes, task="regression").classes is None
    assert load(codes).classes == list(range(100))
    assert load(counts, task="classification").classes[:3] == [0, 1, 2]
    with pytest.raises(dn.InputError, match=r"measurements or 40 classes.*--task"):
        load(AMBIGUOUS["postcodes"](rng))
