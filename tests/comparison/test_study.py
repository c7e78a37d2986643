"""The statistics and the tables of a comparison, on scores that are known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import deap_nets as dn
from deap_nets.comparison.statistics import (
    apply_holm_correction,
    compute_mann_whitney_p,
    count_required_seeds,
)

COSTS = {"generations": 10, "evaluations": 1000, "seconds": 0.5}


def make_study(scores, metric="test_loss", baseline=None):
    results = {
        name: [
            SimpleNamespace(settings={"seed": seed}, metrics={metric: score, **COSTS})
            for seed, score in enumerate(values)
        ]
        for name, values in scores.items()
    }
    return dn.Study(results, None, baseline or next(iter(scores)))


def test_the_summary_has_the_spread_and_corrected_p_values():
    scores = {"low": [1, 2, 3, 4, 5], "base": [11, 12, 13, 14, 30], "same": [30, 14, 13, 12, 11]}
    study = make_study(scores, baseline="base")
    summary = study.summary()
    assert summary.loc["base", "seeds":"max"].tolist() == [5, 13, 11, 12, 14, 30]
    # Of the 252 assignments of ten ranks, two are so extreme, and there are two comparisons.
    assert summary["p"].tolist() == pytest.approx([2 * 2 / 252, np.nan, 1], nan_ok=True)
    row = "low 3.000 2.000 to 4.000 0.016* 10 1,000 0.500"
    assert " ".join(repr(study).splitlines()[1].split()) == row
    assert "Too few" not in repr(study)


def test_ties_are_counted_exactly():
    # The four ones all fall to the first method in 1 of 70 permutations.
    assert compute_mann_whitney_p(np.ones(4), np.zeros(4)) == pytest.approx(2 / 70)
    assert compute_mann_whitney_p(np.ones(20), np.ones(20)) == 1


def test_holm_steps_down_and_keeps_the_order():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]).tolist() == pytest.approx(
        [0.09, 0.04, 0.09, 0.6]
    )


def test_the_table_says_when_no_result_could_be_significant():
    assert [count_required_seeds(n) for n in (1, 2, 6, 7)] == [4, 5, 5, 6]
    assert "use 4 or more" in repr(make_study({"a": [1, 2, 3], "b": [7, 8, 9]}))
    assert "use 4 or more" in repr(make_study({"a": [1], "b": [7]}))


def test_a_run_without_a_score_is_not_dropped():
    study = make_study({"a": [1, 2, 3, 4], "b": [7, 8, 9, np.nan], "c": [5, 6, 7, 8]})
    assert study.summary()["p"].tolist()[1:] == pytest.approx([np.nan, 4 / 70], nan_ok=True)
    assert "A run of b has no finite test loss" in repr(study)


def test_names_are_escaped(tmp_path):
    names = ["=cmd|<b>&", "[1] 5% $x_1$\n\\input{λ}"]
    study = make_study({name: [1, 2] for name in names})
    assert r"| =cmd\|\<b\>\& |" in study.to_markdown()
    latex = r"{[1] 5\% \$x\_1\$ {\textbackslash}input\{\ensuremath{\lambda}\}} &"
    assert latex in study.to_latex()
    page = BeautifulSoup(study._repr_html_(), "html.parser")
    assert (page.find("td").text, page.find("b")) == (names[0], None)
    study.save(tmp_path, formats=())
    for name in ("table.csv", "runs.csv"):
        assert pd.read_csv(tmp_path / name).method[0] == "'" + names[0]
