"""The Adam step, against values computed by hand for the model y = w * x."""

import numpy as np
import pytest
from torch import nn

import deap_nets as dn


def create_toolbox():
    """The mean squared error is 2.5 * (w - 2)**2, so its gradient is 5 * (w - 2)."""
    rows = np.array([[1.0], [2.0]]), np.array([2.0, 4.0])
    data = dn.Dataset(train=rows, validation=rows, task="regression")
    return dn.make_toolbox(nn.Linear(1, 1, bias=False), data, conditioning=False)


def run_adam(starts, rates, **options):
    problem = create_toolbox().evaluator.problem
    genomes, steps = np.float32(starts)[:, None], [(None, rate) for rate in rates]
    genes, moments = problem.run_adam(list(genomes), problem.objectives[0], steps, **options)
    return genes[:, 0].tolist(), moments


def test_two_steps_follow_the_update_rule():
    # Step 1: g = -10, m = -1, v = 0.1, so w = 0.5. Step 2: g = -7.5, m = -1.65, v = 0.15615, so
    # w = 0.5 + 0.5 * (1.65 / 0.19) / sqrt(0.15615 / 0.001999).
    weights, moments = run_adam([0], [0.5, 0.5])
    assert weights == pytest.approx([0.991288], rel=1e-5)
    assert moments["exp_avg"].item() == pytest.approx(-1.65)
    assert moments["exp_avg_sq"].item() == pytest.approx(0.15615, rel=1e-4)


def test_saved_moments_continue_the_trajectory():
    weights, moments = run_adam([0], [0.5])
    assert run_adam(weights, [0.5], moments=moments)[0] == pytest.approx([0.991288], rel=1e-5)


def test_each_genome_has_its_own_rate_and_weight_decay():
    # At w = 1 the gradient is -5. The penalty adds decay * w / 2 rows, giving -3 and +5.
    weights, moments = run_adam([1, 1], [np.array([0.1, 0.3])], decay=np.array([4.0, 20.0]))
    assert weights == pytest.approx([1.1, 0.7])
    assert moments["exp_avg"][:, 0] == pytest.approx([-0.3, 0.5])


def test_damping_is_relative_to_the_gradient():
    # The gradient is normalised to -1, so the step is 0.5 * 1 / (1 + 3).
    assert run_adam([0], [0.5], damping=3.0)[0] == pytest.approx([0.125])
