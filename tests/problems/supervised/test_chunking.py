"""Mutants are cut for a cluster where that pays, and their blocks share the centre's work."""

import numpy as np
import pytest
import torch

import deap_nets as dn
from deap_nets.config import Config
from deap_nets.forward import sharing
from deap_nets.genomes.candidates import PerturbationBatch, materialize_genomes
from deap_nets.models.named import build_model
from deap_nets.problems.batches import Batch
from deap_nets.problems.supervised.problem import SupervisedProblem


def problem_for(name, hidden=None):
    generator = torch.Generator().manual_seed(0)
    data = dn.load_data((torch.rand(200, 784, generator=generator), torch.arange(200) % 10))
    return SupervisedProblem(build_model(name, (784,), 10, hidden, (1, 28, 28)), data, Config())


def mutants_of(problem, count, seed=0):
    centre = problem.codec.sample(1, seed)[0]
    return PerturbationBatch(problem.noise, centre, np.arange(count), np.full(count, 0.1))


@pytest.mark.parametrize(
    ("name", "hidden", "rows", "blocks"),
    [("mlp", None, 1024, 1), ("mlp", None, 54000, 8), ("mlp", [128] * 2, 1024, 8)],
)
def test_heavy_scoring_is_cut_for_eight_workers(name, hidden, rows, blocks):
    problem = problem_for(name, hidden)
    assert len(problem.split_blocks(mutants_of(problem, 101), Batch(rows, 0))) == blocks


def test_blocks_multiply_the_centre_by_their_rows_once(monkeypatch):
    problem, calls, matmul_transposed = problem_for("mlp"), [], sharing.matmul_transposed
    monkeypatch.setattr(
        sharing, "matmul_transposed", lambda *pair: calls.append(1) or matmul_transposed(*pair)
    )
    first, second = mutants_of(problem, 4), mutants_of(problem, 4, seed=1)
    for mutants, batch in [(first, Batch(32, 0)), (first, Batch(32, 1)), (second, Batch(32, 1))]:
        scores = [problem.score(mutants[block], batch) for block in (slice(2), slice(2, 4))]
        expected = problem.score(materialize_genomes(mutants), batch)
        np.testing.assert_allclose(np.concatenate(scores), expected, rtol=1e-5)
    assert len(calls) == 3
