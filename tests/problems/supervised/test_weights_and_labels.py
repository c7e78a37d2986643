"""Multi-label and one-hot targets, torch's losses, objectives by row, and weighted rows."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score, r2_score
from support import assert_same_run
from torch import nn

import deap_nets as dn

QUICK = {"population": 20, "generations": 40, "progress": False}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4)).astype(np.float32)
LABELS = (X[:, :3] > 0).astype(int)
CLASSES = X[:, :3].argmax(axis=1)
WEIGHTS = RNG.uniform(0, 5, 300)
COSTS = torch.tensor([1.0, 5, 0.2])


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
@pytest.mark.parametrize("kind", [int, float, bool])
def test_several_labels_a_row(ending, kind, tmp_path):
    data = dn.load_data((X, LABELS.astype(kind)))
    result = dn.evolve(nn.Sequential(nn.Linear(4, 3), ending), data, out=tmp_path, **QUICK)
    logits = result.model[0](data.test.x)
    loss = F.binary_cross_entropy_with_logits(logits, data.test.y.float()).item()
    assert result.metrics["test_loss"] == pytest.approx(loss, rel=1e-3)
    assert (dn.load_run(tmp_path).predict(X) == LABELS).mean() > 0.95
    assert np.allclose(result.predict_proba(data.test.x), logits.sigmoid().detach(), atol=1e-5)


def test_label_columns_on_the_command_line(cli):
    pd.DataFrame(np.c_[X, LABELS], columns=[*"wxyzabc"]).to_csv("t.csv", index=False)
    flags = "--target a b c --generations 30 --out run"
    assert cli("train", "--data", "t.csv", *flags.split())[0] == 0
    assert cli("predict", "run", "t.csv")[1].startswith("label_a,label_b,label_c,p_a,p_b,p_c\n")


@pytest.mark.parametrize("kind", [int, float, bool])
def test_one_hot_rows_are_classes(kind):
    one_hot = np.eye(3, dtype=kind)[CLASSES]
    assert (
        dn.load_data((X, one_hot)).compute_fingerprint()
        == dn.load_data((X, CLASSES)).compute_fingerprint()
    )
    assert dn.load_data((X, one_hot), task="regression").classes is None
    assert dn.load_data((X, one_hot), task="multilabel").target.is_multilabel


@pytest.mark.parametrize("y", [np.eye(3)[CLASSES], LABELS * 1.0])
def test_a_regression_on_indicators_resumes_as_one(y, tmp_path):
    dn.evolve("linear", dn.load_data((X, y), task="regression"), out=tmp_path, **QUICK)
    assert dn.resume(tmp_path, data=dn.load_data((X, y)), progress=False).classes is None


@pytest.mark.parametrize(
    ("loss", "y", "outputs"),
    [
        (nn.L1Loss(), X[:, 0] * 3, 1),
        (F.huber_loss, X[:, :2] * 3, 2),
        (partial(F.smooth_l1_loss, beta=0.3), X[:, 0], 1),
        (nn.CrossEntropyLoss(weight=COSTS, label_smoothing=0.1), CLASSES, 3),
        (nn.CrossEntropyLoss(ignore_index=1), CLASSES, 3),
        (partial(F.cross_entropy, weight=COSTS), CLASSES, 3),
        (nn.MultiMarginLoss(), CLASSES, 3),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0])), LABELS[:, 0], 1),
        (nn.BCEWithLogitsLoss(pos_weight=COSTS), LABELS, 3),
    ],
)
@pytest.mark.parametrize("algorithm", ["ga", "adam"])
def test_a_torch_loss_has_torchs_value(loss, y, outputs, algorithm):
    data, options = dn.load_data((X, y)), {"generations": 5, "progress": False}
    result = dn.evolve(
        nn.Linear(4, outputs), data, objectives=[loss], algorithm=algorithm, **options
    )
    (name,) = (each["custom"] for each in result.settings["objectives"])
    out, targets = result.model(data.validation.x), data.validation.y
    expected = loss(out, targets if y is CLASSES else targets.float().view_as(out)).item()
    assert result.metrics[f"validation_{name}"] == pytest.approx(expected, rel=1e-4)
    assert min(row[f"validation_{name}"] for row in result.logbook) == pytest.approx(expected, 1e-3)


def test_a_loss_that_does_not_fit_is_refused():
    with pytest.raises(dn.InputError, match="bce_loss cannot score"):
        dn.evolve(nn.Linear(4, 1), dn.load_data((X, LABELS[:, 0])), objectives=[nn.BCELoss()])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_an_objective_by_row_is_its_mean(shape):
    data = dn.load_data((X, X[:, 0]), sample_weight=WEIGHTS)
    own = dn.Objective(lambda out, t: (out.view(shape) - t).square(), per_row=True)
    toolbox = dn.make_toolbox(nn.Linear(4, 1), data, objectives=[own, "squared-error"])
    mine, built_in = toolbox.evaluate(toolbox.individual())
    assert mine == pytest.approx(built_in, rel=1e-5)
    problem = toolbox.evaluator.problem
    rows = problem.objective_evaluator.compute_row_scores(
        own, torch.zeros(2, 180, 1), problem.get_samples(None).y
    )
    assert torch.allclose(rows[1], data.train.y**2 * data.weights["train"], atol=1e-5)
    with pytest.raises(dn.InputError, match="for each of"):
        dn.evolve("linear", data, objectives=[dn.Objective(lambda *_: 1.0, per_row=True)])


@pytest.mark.parametrize("algorithm", ["ga", "es", "adam"])
def test_rows_of_weight_zero_do_not_count(algorithm):
    is_wrong = np.arange(300) % 3 > 0
    data = dn.load_data(
        (X, np.where(is_wrong, -X[:, 0], X[:, 0])), sample_weight=~is_wrong * WEIGHTS
    )
    result = dn.evolve("linear", data, algorithm=algorithm, batch_size=64, generations=150)
    assert r2_score(X[:, 0], result.predict(X)) > 0.95
    x, y = data.validation
    expected = r2_score(y, result.predict(x), sample_weight=data.weights["validation"])
    assert result.metrics["validation_r2"] == pytest.approx(expected, rel=1e-4)
    assert result.metrics["test_r2"] < 0


def test_balanced_classes_give_the_balanced_accuracy():
    y = X[:, 0] + RNG.normal(size=300) > 1.8
    data = dn.load_data((X, y), class_weight="balanced")
    result = dn.evolve("linear", data, **QUICK)
    expected = balanced_accuracy_score(data.train.y, result.predict(data.train.x))
    assert result.metrics["train_accuracy"] == pytest.approx(expected)
    assert result.predict(X).mean() > 2 * y.mean()


def test_a_tables_weights_are_no_feature_and_resume(tmp_path):
    frame = pd.DataFrame(X).add_prefix("x").assign(w=WEIGHTS, label=CLASSES)
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = dn.load_data(tmp_path / "t.csv", sample_weight="w", class_weight={1: 3})
    same = dn.load_data((X, CLASSES), sample_weight=WEIGHTS * np.where(CLASSES == 1, 3, 1))
    assert data.shape == (4,)
    assert torch.allclose(data.weights["train"], same.weights["train"])
    stop = {"out": tmp_path / "run", "callback": lambda state: state.generation == 5}
    dn.evolve("linear", data, **stop, **QUICK)
    assert_same_run(dn.resume(tmp_path / "run"), dn.evolve("linear", data, **QUICK))


def test_weights_on_the_command_line(cli):
    pd.DataFrame(X).add_prefix("x").assign(w=WEIGHTS, label=CLASSES).to_csv("t.csv", index=False)
    flags = "--sample-weight w --class-weight balanced --generations 3 --out run"
    assert cli("train", "--data", "t.csv", *flags.split())[0] == 0
    assert dn.load_run("run").transform.shape == (4,)


def test_an_own_objective_gets_the_weights_or_is_refused():
    def error(outputs, targets, sample_weight):
        return np.average(outputs.argmax(1) != targets, weights=sample_weight)

    data = dn.Dataset(train=(X, CLASSES, WEIGHTS), validation=(X, CLASSES, WEIGHTS))
    metrics = dn.evolve("linear", data, objectives=[dn.Objective(error)], **QUICK).metrics
    assert metrics["train_error"] == pytest.approx(1 - metrics["train_accuracy"], abs=1e-5)
    with pytest.raises(dn.InputError, match="would ignore"):
        dn.evolve("linear", data, objectives=[dn.Objective(lambda outputs, _: outputs.mean())])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": WEIGHTS[:9]}, "each of 300 rows"),
        ({"sample_weight": WEIGHTS - 1}, "0 or more"),
        ({"sample_weight": WEIGHTS * 0}, "zero"),
        ({"sample_weight": "w"}, "no table"),
        ({"class_weight": {7: 2}}, "Unknown class"),
        ({"class_weight": "balanced", "task": "regression"}, "one class for each row"),
    ],
)
def test_wrong_weights_are_refused(options, message):
    with pytest.raises(dn.InputError, match=message):
        dn.load_data((X, CLASSES), **options)
