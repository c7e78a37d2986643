"""A seed stands for the same noise on every device."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from deap_nets.config import Config
from deap_nets.genomes.candidates import PerturbationBatch
from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.layout import Layout
from deap_nets.genomes.noise import Noise, write_candidate
from deap_nets.genomes.seeded_noise import draw_noise, draw_noise_in_torch
from deap_nets.problems.supervised.problem import SupervisedProblem

SEEDS = np.array([0, 1, 2**31, 2**32 - 1, 2**32, 2**62 - 1, 1234567890123456789])


def test_torch_draws_the_numbers_of_the_compiled_loop(device):
    expected = draw_noise(SEEDS, 70_001, torch.device("cpu"))
    assert torch.equal(draw_noise_in_torch(SEEDS, 70_001, torch.device(device)).cpu(), expected)


def test_the_mean_moves_by_the_sum_of_perturbations_and_is_not_pickled(device, digits):
    model = nn.Sequential(nn.Linear(64, 500), nn.Linear(500, 1), nn.Linear(1, 10))
    problem = SupervisedProblem(model, digits, Config(device=device))
    noise, (first, other) = problem.noise, problem.codec.sample(2, 0)
    size, steps = len(pickle.dumps(noise)), np.linspace(-0.3, 0.4, len(SEEDS))
    # The device's copy has to follow a move, and a jump to another mean.
    for mean in (noise.move_mean(first, SEEDS, steps), other):
        changes = noise.build_genome_array(PerturbationBatch(noise, mean, SEEDS, steps)) - mean
        moved = noise.move_mean(mean, SEEDS, steps, 0.5)
        np.testing.assert_allclose(moved, 0.5 * mean + changes.sum(axis=0), atol=1e-5)
    assert len(pickle.dumps(noise)) == size


def create_noise(model, device="cpu"):
    return Noise(Codec(Layout(model), model, Config()), torch.device(device))


def test_sequence_layers_get_rank_one_noise_at_their_fan_in_scale():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    layers = {
        "table": nn.Embedding(100, 16),
        "tied": nn.Embedding(100, 16),
        "head": nn.Linear(16, 100, bias=False),
        "projection": conv1d(25, 64),
        "gru": nn.GRU(36, 25, bias=False),
        "attention": nn.MultiheadAttention(36, 2, bias=False),
    }
    layers["head"].weight = layers["tied"].weight
    noise = create_noise(nn.ModuleDict(layers))
    expected = {
        "table.weight": 1,
        "tied.weight": 1 / 4,
        "projection.weight": 1 / 8,
        "gru.weight_ih_l0": 1 / 6,
        "gru.weight_hh_l0": 1 / 5,
        "attention.in_proj_weight": 1 / 6,
        "attention.out_proj.weight": 1 / 6,
    }
    assert {name: noise.scales[name] for name in noise.rank_one_names} == pytest.approx(expected)
    assert noise.scales["projection.bias"] == pytest.approx(3 / 8)


@pytest.mark.parametrize("row_count", [5, 100])
def test_a_tensor_mean_stays_on_its_device_and_keeps_its_padding_row(device, row_count):
    model = nn.Embedding(row_count, 16, padding_idx=2)
    noise, mean = create_noise(model, device), torch.ones(row_count * 16, device=device)
    moved = noise.move_mean(mean, SEEDS, torch.ones(len(SEEDS), device=device), 0.5)
    genomes = noise.build_genomes(PerturbationBatch(noise, mean, SEEDS, np.ones(len(SEEDS))))
    assert noise.repair is None
    assert moved.device == genomes.device == mean.device
    for genes in (moved, *genomes):
        assert (genes.view(-1, 16) == 1).all(dim=1).nonzero().tolist() == [[2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_written_candidate_has_its_genes_and_each_layer_its_own_noise(dtype):
    model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40)).to(dtype)
    noise, working_copy = create_noise(model), deepcopy(model)
    batch = PerturbationBatch(noise, torch.zeros(noise.layout.size), SEEDS, np.ones(len(SEEDS)))
    write_candidate(working_copy, noise.parameters(batch), 3)
    expected = noise.build_genomes(batch)[3].to(dtype).float()
    assert torch.equal(noise.layout.read(working_copy), expected)
    assert not torch.equal(working_copy[0].weight, working_copy[1].weight)


def test_drawing_genomes_leaves_the_module_unchanged():
    model = nn.Sequential(nn.Linear(3, 4), nn.GRU(4, 2), nn.BatchNorm1d(2))
    model[0].bias.requires_grad_(False)
    before = deepcopy(model.state_dict())
    genomes = Layout(model).draw(model, 2)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert genomes.isfinite().all()
    assert not torch.equal(*genomes)
