"""The memetic algorithm's self-adaptation, against values computed by hand."""

import random

import numpy as np
import pytest
from torch import nn

import deap_nets as dn
from deap_nets.toolbox.tuning import cx_mean, mut_factors


@pytest.fixture
def parents(blobs):
    return dn.make_toolbox(nn.Linear(5, 3), blobs, seed=0).population(n=2)


def fix_normal_draws(monkeypatch, *draws):
    remaining = iter(draws)
    monkeypatch.setattr(
        random, "lognormvariate", lambda mean, sigma: np.exp(mean + sigma * next(remaining))
    )


def test_factors_start_at_one_and_compound(parents, monkeypatch):
    fix_normal_draws(monkeypatch, 1, -2, 0.5, 1)
    (child,) = mut_factors(parents[0])
    # exp(0.3) and exp(-0.6)
    assert (child.lr_factor, child.decay_factor) == pytest.approx((1.349859, 0.548812), rel=1e-5)
    mut_factors(child, strength=4)
    # exp(0.3 + 0.6) and exp(-0.6 + 1.2)
    assert (child.lr_factor, child.decay_factor) == pytest.approx((2.459603, 1.822119), rel=1e-5)


@pytest.mark.parametrize(("draw", "expected"), [(100, (6, 1000)), (-100, (0.45, 0.001))])
def test_factors_are_clipped(draw, expected, parents, monkeypatch):
    fix_normal_draws(monkeypatch, draw, draw)
    (child,) = mut_factors(parents[0])
    assert (child.lr_factor, child.decay_factor) == expected


def test_crossover_averages_genes_and_keeps_the_first_parents_factors(parents):
    first, second = parents
    first[:], second[:] = [1.0] * 18, [4.0] * 18
    first.lr_factor, second.lr_factor = 2, 5
    cx_mean(first, second)
    assert (list(first), list(second), first.lr_factor) == ([2.5] * 18, [4.0] * 18, 2)
