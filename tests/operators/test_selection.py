import torch
from deap import tools
from torch import nn

import deap_nets as dn


def test_deaps_crowded_tournament_follows_sel_nsga2_with_failures(blobs):
    toolbox = dn.make_toolbox(nn.Linear(5, 3), blobs, objectives=["loss", "sum-of-squares"])
    population = toolbox.population(n=8)
    # Only a tie reads the crowding distance, so most have to fail.
    for place, each in enumerate(population):
        each.fitness.values = (place, -place) if place < 2 else (torch.inf, torch.inf)
    parents = tools.selTournamentDCD(dn.operators.sel_nsga2(population, 8), 8)
    assert len(parents) == 8
    assert any(each.fitness.values == (0, 0) for each in parents)
