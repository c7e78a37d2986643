"""Custom operators, toolboxes and algorithms under `evolve` and `resume`."""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from deap import base, creator, tools
from support import assert_same_run, get_small_options, weights
from torch import nn

import deap_nets as dn

DEAP_OPERATORS = {
    "crossover": tools.cxTwoPoint,
    "mutation": partial(tools.mutGaussian, mu=0, sigma=0.3, indpb=0.2),
    "parents": partial(tools.selTournament, tournsize=3),
    "survival": tools.selBest,
}
SMALL_RUN = {"population": 8, "generations": 10, "batch_size": 32, "log_every": 1}


def stop_at_generation_five(state):
    return state.generation == 5


@pytest.mark.parametrize("algorithm", [None, "islands", "memetic"])
def test_stock_operators_learn_and_resume_to_the_same_bits(algorithm, blobs, tmp_path):
    options = {**SMALL_RUN, **DEAP_OPERATORS, "algorithm": algorithm}
    options |= {"meet_every": 2, "processes": 1} if algorithm == "islands" else {}
    uninterrupted = dn.evolve("linear", blobs, **options)
    assert (
        uninterrupted.logbook[-1]["validation_loss"]
        < 0.9 * uninterrupted.logbook[0]["validation_loss"]
    )
    dn.evolve("linear", blobs, out=tmp_path, callback=stop_at_generation_five, **options)
    assert dn.load_run(tmp_path).settings["mutation"] == "mutGaussian"
    with pytest.raises(dn.InputError, match="as parents"):
        dn.resume(tmp_path, data=blobs)
    assert_same_run(dn.resume(tmp_path, data=blobs, **DEAP_OPERATORS), uninterrupted)


def test_an_operator_sees_whole_individuals_of_real_weights_and_any_generator(blobs, tmp_path):
    genome_sizes = []

    def mutate_first_gene(individual):
        genome_sizes.append(len(individual))
        individual[0] += np.random.randn() + torch.randn(()).item() + random.random()
        return (individual,)

    options = {**SMALL_RUN, "mutation": mutate_first_gene, "crossover": "none", "init": "model"}
    model = nn.Linear(5, 3)
    uninterrupted = dn.evolve(model, blobs, **options)
    assert genome_sizes == [18] * (7 + 80)
    assert torch.equal(weights(uninterrupted.model)[1:], weights(model)[1:])
    dn.evolve(model, blobs, out=tmp_path, callback=stop_at_generation_five, **options)
    assert_same_run(dn.resume(tmp_path, data=blobs, mutation=mutate_first_gene), uninterrupted)


def test_deaps_loop_uses_what_each_operator_returns(blobs):
    states = []
    dn.evolve(
        "linear",
        blobs,
        crossover=lambda a, b: ([1.0] * 18, b),
        mutation=lambda child: (dn.Individual(np.asarray(child) + 5),),
        survival=lambda individuals, k: individuals[:k],
        crossover_probability=1,
        bounds=(-1, 3),
        callback=states.append,
        **SMALL_RUN,
    )
    assert (np.array(states[0].population) == 3).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mutation": lambda child: child}, "tuple of 1"),
        ({"crossover": lambda a, b: None}, "tuple of 2"),
        ({"parents": lambda individuals, k: list(range(k))}, "list of individuals"),
        ({"mutation": lambda child: (child[:5],)}, "18 genes"),
        ({"algorithm": object()}, "Cannot use algorithm"),
    ],
)
def test_an_operator_that_breaks_deap_conventions_raises(options, message, blobs):
    with pytest.raises(dn.InputError, match=message):
        dn.evolve("linear", blobs, **SMALL_RUN, **options)


def test_nsga2_takes_deaps_crowded_tournament(blobs):
    result = dn.evolve(
        "linear", blobs, **get_small_options("nsga2", parents=tools.selTournamentDCD)
    )
    assert len(result.front) > 1


def create_modified_toolbox(blobs):
    toolbox = dn.make_toolbox("linear", blobs, batch_size=32, seed=3)
    toolbox.register("mate", tools.cxTwoPoint)
    toolbox.register("mutate", DEAP_OPERATORS["mutation"])
    toolbox.register("select", tools.selBest)
    return toolbox


def test_a_modified_toolbox_is_used_and_resumes(blobs, tmp_path):
    toolbox, calls = create_modified_toolbox(blobs), []
    for name in ("mate", "mutate", "select"):
        toolbox.decorate(
            name, lambda f, name=name: lambda *a, **k: calls.append(name) or f(*a, **k)
        )
    entries, batch = dict(vars(toolbox)), toolbox.evaluator.batch
    uninterrupted = dn.evolve(toolbox, **SMALL_RUN)
    assert (calls.count("mutate"), calls.count("select")) == (80, 10)
    assert 60 < calls.count("mate") < 80
    assert (vars(toolbox), toolbox.evaluator.batch, uninterrupted.settings["seed"]) == (
        entries,
        batch,
        3,
    )
    dn.evolve(toolbox, out=tmp_path, callback=stop_at_generation_five, **SMALL_RUN)
    with pytest.raises(dn.InputError, match="as toolbox"):
        dn.resume(tmp_path, data=blobs)
    assert_same_run(dn.resume(tmp_path, toolbox=create_modified_toolbox(blobs)), uninterrupted)


def test_a_replaced_evaluate_determines_fitness_and_model_selection(blobs):
    toolbox = create_modified_toolbox(blobs)
    toolbox.register("evaluate", lambda each: (float(np.square(each.genes - 1).sum()),))
    result = dn.evolve(toolbox, population=20, generations=60)
    assert (weights(result.model) - 1).abs().max() < 0.3
    assert result.metrics["evaluations"] == 20 + 60 * 40


def test_a_toolboxs_refining_map_and_several_objectives(blobs):
    toolbox = dn.make_toolbox("linear", blobs, objectives=["loss", "sum-of-squares"], seed=0)
    plain = dn.evolve(toolbox, population=8, generations=3)
    toolbox.register("map", dn.lamarckian(toolbox.map, lr=0.05))
    refined = dn.evolve(toolbox, population=8, generations=3)
    assert (refined.settings["algorithm"], bool(refined.front)) == ("nsga2", True)
    assert refined.metrics["train_loss"] < 0.7 * plain.metrics["train_loss"]


def test_creators_individuals_keep_their_strategy_through_a_checkpoint(blobs, tmp_path):
    creator.create("Least", base.Fitness, weights=(-1.0,))
    creator.create("Adaptive", list, fitness=creator.Least)

    def create_individual():
        created = creator.Adaptive(random.gauss(0, 1) for _ in range(18))
        created.strategy = [0.3] * 18
        return created

    toolbox = create_modified_toolbox(blobs)
    toolbox.register("individual", create_individual)
    toolbox.register("mutate", tools.mutESLogNormal, c=1, indpb=0.5)
    dn.evolve(toolbox, out=tmp_path, callback=stop_at_generation_five, **SMALL_RUN)
    assert_same_run(dn.resume(tmp_path, toolbox=toolbox), dn.evolve(toolbox, **SMALL_RUN))


@pytest.mark.parametrize(
    ("create_toolbox", "options", "message"),
    [
        (lambda _: base.Toolbox(), {}, "make_toolbox"),
        (create_modified_toolbox, {"bounds": (0, 1)}, "bounds"),
    ],
)
def test_a_foreign_toolbox_or_a_toolbox_option_is_rejected(create_toolbox, options, message, blobs):
    with pytest.raises(dn.InputError, match=message):
        dn.evolve(create_toolbox(blobs), **options)


@dataclass
class HillClimber(dn.Algorithm):
    sigma: float = 0.3

    def start(self):
        super().start()
        self.nested_state = {"sizes": (np.float32(1), [torch.ones(2)])}

    def step(self, progress):
        best = self.champion().genes
        noise = self.sigma * np.random.randn(self.population, len(best))
        self.individuals = self.scored([dn.Individual(genes) for genes in best + noise])
        self.sigma *= 0.9


def test_a_custom_algorithm_resumes_without_serialization_code(blobs, tmp_path):
    algorithm_instance = HillClimber(sigma=0.5)
    uninterrupted = dn.evolve("linear", blobs, algorithm=algorithm_instance, **SMALL_RUN)
    assert (algorithm_instance.sigma, uninterrupted.settings["algorithm"]) == (0.5, "HillClimber")
    assert uninterrupted.metrics["evaluations"] == 88
    assert (
        uninterrupted.logbook[-1]["validation_loss"]
        < 0.9 * uninterrupted.logbook[0]["validation_loss"]
    )
    dn.evolve(
        "linear",
        blobs,
        algorithm=algorithm_instance,
        out=tmp_path,
        callback=stop_at_generation_five,
        **SMALL_RUN,
    )
    with pytest.raises(dn.InputError, match="as algorithm"):
        dn.resume(tmp_path, data=blobs)
    assert_same_run(dn.resume(tmp_path, data=blobs, algorithm=HillClimber()), uninterrupted)
    assert dn.plots.save_figures(tmp_path)


def test_state_that_a_checkpoint_cannot_hold_is_refused_at_the_start(blobs, tmp_path):
    class UnserializableAlgorithm(HillClimber):
        def start(self):
            super().start()
            self.generator = random.Random()

    with pytest.raises(dn.InputError, match="attribute 'generator'"):
        dn.evolve("linear", blobs, algorithm=UnserializableAlgorithm(), out=tmp_path)


def test_a_conditioned_toolbox_learns_in_a_stock_loop(digits):
    from deap.algorithms import eaMuPlusLambda

    toolbox = dn.make_toolbox("linear", digits, conditioning=True, seed=0)
    population, _ = eaMuPlusLambda(
        toolbox.population(n=100), toolbox, 100, 100, 0.7, 0.3, 300, verbose=False
    )
    model, (x, y) = toolbox.to_model(tools.selBest(population, 1)[0]), digits.test
    assert (model(x).argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize("name", ["ga", "steady-state", "pso", "memetic"])
@pytest.mark.parametrize("form", ["genes", "parameters"])
def test_bounds_for_each_gene_or_parameter(name, form, blobs):
    low, up = np.float32([0] * 15 + [-3] * 3), np.float32([0.25] * 15 + [-2] * 3)
    bounds = (low, up) if form == "genes" else {"weight": (0, 0.25), "bias": (-3, -2)}
    states = []
    dn.evolve(
        nn.Linear(5, 3), blobs, callback=states.append, **get_small_options(name, bounds=bounds)
    )
    genes = np.array([each for state in states for each in state.population])
    assert ((low <= genes) & (genes <= up)).all()
    assert len(np.unique(genes[:, :15])) > 2


def test_starting_genomes(blobs):
    trained_weights = weights(dn.evolve("linear", blobs, generations=30).model)
    initial_genomes = [np.zeros(18), dn.Individual(trained_weights)]
    first = dn.make_toolbox("linear", blobs, init=initial_genomes).population(n=3)
    np.testing.assert_array_equal(first[:2], initial_genomes)
    result = dn.evolve("linear", blobs, init=initial_genomes, generations=1)
    assert result.logbook[0]["train_accuracy"] > 0.8
    with pytest.raises(dn.InputError, match="18 genes"):
        dn.evolve("linear", blobs, init=[np.zeros(3)])
