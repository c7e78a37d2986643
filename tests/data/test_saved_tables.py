"""Runs whose data would be read differently today still predict the same, and resume."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import saved_tables
import torch

import deap_nets as dn

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN_DIRECTORIES = sorted(FIXTURES.glob("format-?-tables/*"))


@pytest.mark.parametrize("stored", RUN_DIRECTORIES, ids=lambda path: path.name)
def test_a_saved_run_predicts_the_same_and_resumes(stored, tmp_path):
    run_directory = shutil.copytree(stored, tmp_path / "run")
    data, raw, _ = saved_tables.create_source(stored.name, tmp_path)
    result = dn.load_run(run_directory)
    expected = json.loads((run_directory / "predictions.json").read_text())
    np.testing.assert_allclose(result.outputs(raw)[:10, 0], expected["outputs"], atol=1e-4)
    if result.classes:
        assert result.predict(raw)[:10].tolist() == expected["predictions"]
    else:
        np.testing.assert_allclose(result.predict(raw)[:10], expected["predictions"], rtol=1e-4)
    resumed = dn.resume(run_directory, data=data, generations=3)
    assert (resumed.metrics["generations"], resumed.classes) == (3, result.classes)
    if isinstance(data, Path):
        assert dn.resume(run_directory, generations=4).metrics["generations"] == 4


def test_a_changed_table_is_detected(tmp_path):
    run_directory = shutil.copytree(FIXTURES / "format-1-tables/prices", tmp_path / "run")
    path, *_ = saved_tables.create_source("prices", tmp_path)
    path.write_text(path.read_text().replace("\n7,", "\n8,"))
    with pytest.raises(dn.InputError, match="data has changed"):
        dn.resume(run_directory, data=path, generations=3)


def test_pickled_data_sets_and_estimators_of_version_0_3_open():
    stored = pickle.loads((FIXTURES / "data-objects-0.3.0.pickle").read_bytes())
    x = saved_tables.X
    probabilities = stored["estimator"].predict_proba(x.ravel()[:160].reshape(10, 4, 4))
    np.testing.assert_allclose(probabilities, stored["probabilities"], atol=1e-6)
    torch.testing.assert_close(
        stored["table"].transform(saved_tables.FRAME[:20]), stored["table_features"]
    )
    assert stored["multi_input"].transform((x[:5], x[5:10])).shape == (5, 4)
    for name in ("table", "multi_input"):
        assert dn.evolve("linear", stored[name], generations=1).metrics["generations"] == 1


@pytest.mark.parametrize(
    "load", [dn.load_data, lambda pair, **task: dn.Dataset(train=pair, validation=pair, **task)]
)
def test_a_regression_resumes_with_arrays_that_are_now_read_as_classes(load, tmp_path):
    source = saved_tables.X, saved_tables.INDEX % 5 + 3
    dn.evolve("linear", load(source, task="regression"), generations=1, out=tmp_path)
    assert dn.resume(tmp_path, data=load(source), generations=2).classes is None
