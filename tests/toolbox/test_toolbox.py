import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch
from deap import algorithms, base, creator, tools
from support import compute_plain_loss, weights
from torch import nn

import deap_nets as dn


@pytest.fixture
def toolbox(blobs):
    return dn.make_toolbox(nn.Linear(5, 3), blobs, bounds=(-1, 1))


def run_stock_loop(toolbox, generations=10):
    population = toolbox.population(n=20)
    algorithms.eaMuPlusLambda(population, toolbox, 20, 20, 0.7, 0.3, generations, verbose=False)
    return population


def assert_true_fitness(toolbox, population, data):
    for individual in population:
        expected = compute_plain_loss(toolbox.to_model(individual), data.train)
        assert individual.fitness.values[0] == pytest.approx(expected, rel=1e-5)


def test_stock_loops_statistics_and_hall_of_fame(toolbox, blobs):
    assert type(toolbox) is base.Toolbox
    statistics, hall = tools.Statistics(lambda each: each.fitness.values[0]), tools.HallOfFame(3)
    statistics.register("min", min)
    population, log = algorithms.eaSimple(
        toolbox.population(n=30), toolbox, 0.8, 0.5, 25, statistics, hall, False
    )
    assert log[-1]["min"] < 0.8 * log[0]["min"]
    assert_true_fitness(toolbox, [*population, *hall, *run_stock_loop(toolbox)], blobs)


def test_stock_operators_replace_the_defaults(toolbox, blobs):
    toolbox.register("mate", tools.cxBlend, alpha=0.3)
    toolbox.register("mutate", tools.mutGaussian, mu=0, sigma=0.1, indpb=0.3)
    toolbox.register("select", tools.selTournament, tournsize=2)
    toolbox.register("map", map)
    assert_true_fitness(toolbox, run_stock_loop(toolbox), blobs)


def test_a_creator_class_replaces_our_individual(toolbox, blobs):
    creator.create("Lowest", base.Fitness, weights=(-1.0,))
    creator.create("Listed", list, fitness=creator.Lowest)
    toolbox.register("individual", tools.initRepeat, creator.Listed, random.random, 18)
    toolbox.register("map", dn.lamarckian(toolbox.map))
    population = run_stock_loop(toolbox, 2)
    assert type(population[0]) is creator.Listed
    assert_true_fitness(toolbox, population, blobs)


def test_migration_and_pareto_front(blobs):
    toolbox = dn.make_toolbox(nn.Linear(5, 3), blobs, objectives=("loss", "sum-of-squares"))
    islands, front = [run_stock_loop(toolbox, 3) for _ in range(2)], tools.ParetoFront()
    best = tools.selBest(islands[0], 1)[0]
    tools.migRing(islands, 1, tools.selBest, tools.selWorst)
    front.update(islands[1])
    assert best in islands[1]
    assert front[0] == tools.selBest(islands[1], 1)[0]
    assert_true_fitness(toolbox, islands[1], blobs)


@pytest.mark.parametrize(
    "method", sorted({"spawn", "fork"} & {*multiprocessing.get_all_start_methods()})
)
def test_a_process_pool_scores_and_refinement_survives_it(toolbox, blobs, method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        toolbox.register("map", pool.map)
        plain = run_stock_loop(toolbox, 2)
        toolbox.register("map", dn.lamarckian(toolbox.map, lr=0.05))
        refined = run_stock_loop(toolbox, 2)
    assert_true_fitness(toolbox, plain + refined, blobs)
    assert refined[0].fitness.values < (0.7 * plain[0].fitness.values[0],)


def test_random_seed_makes_a_toolbox_reproducible(blobs):
    def run_with_seed(seed):
        random.seed(seed)
        return run_stock_loop(dn.make_toolbox(nn.Linear(5, 3), blobs, batch_size=16))

    assert run_with_seed(1) == run_with_seed(1) != run_with_seed(2)


def test_two_toolboxes_do_not_interfere(toolbox, blobs, digits):
    other = dn.make_toolbox(nn.Linear(64, 10), digits, objectives=("accuracy", "loss"))
    other_population, population = run_stock_loop(other, 1), run_stock_loop(toolbox, 1)
    assert (len(population[0]), population[0].fitness.weights) == (18, (-1,))
    assert (len(other_population[0]), other_population[0].fitness.weights) == (650, (1, -1))
    assert toolbox.map(other.evaluate, other_population[:1])[0] == pytest.approx(
        other_population[0].fitness.values
    )
    with pytest.raises(dn.InputError, match="18 genes"):
        toolbox.evaluate(other_population[0])


def test_a_toolbox_pickles(toolbox):
    individual = toolbox.individual()
    assert pickle.loads(pickle.dumps(toolbox)).evaluate(individual) == toolbox.evaluate(individual)


@pytest.mark.parametrize("is_lamarckian", [False, True])
def test_a_decorated_evaluate_keeps_its_penalty(toolbox, is_lamarckian):
    population = toolbox.population(n=2)
    population[0][0], population[1][0] = 0.9, -0.9
    before = population[1].genes.copy()
    toolbox.decorate("evaluate", tools.DeltaPenalty(lambda each: each[0] < 0, 99.0))
    mapper = dn.lamarckian(toolbox.map) if is_lamarckian else toolbox.map
    scores = mapper(toolbox.evaluate, population)
    assert scores[0] == (99,)
    assert scores[1] == toolbox.evaluate(population[1])
    assert (population[1].genes != before).any() == is_lamarckian


def test_the_batch_stays_until_next_batch_which_rescores_without_refining(blobs):
    toolbox = dn.make_toolbox(nn.Linear(5, 3), blobs, batch_size=8)
    toolbox.register("map", dn.lamarckian(toolbox.map))
    population = run_stock_loop(toolbox, 2)
    genes, old = np.array(population), population[0].fitness.values
    assert toolbox.evaluate(population[0]) == pytest.approx(old, rel=1e-5)
    toolbox.next_batch(population)
    assert population[0].fitness.values != pytest.approx(old, rel=1e-3)
    assert population[0].fitness.values == pytest.approx(toolbox.evaluate(population[0]), rel=1e-5)
    np.testing.assert_array_equal(population, genes)


def test_an_option_that_no_operator_reads_warns(blobs):
    with pytest.warns(UserWarning, match="mutation_size has no effect .* 'polynomial'") as caught:
        dn.make_toolbox(nn.Linear(5, 3), blobs, bounds=(-1, 1), mutation_size=0.1)
    assert caught[0].filename == __file__


def test_init_determines_the_initial_genes(blobs):
    model = nn.Linear(5, 3)
    fresh = np.array(dn.make_toolbox(model, blobs).population(n=50))
    uniform = np.array(
        dn.make_toolbox(model, blobs, init="uniform", bounds=(2, 3)).population(n=50)
    )
    warm = dn.make_toolbox(model, blobs, init="model").population(n=2)
    assert 0.4 < np.abs(fresh).max() <= 5**-0.5
    assert 2 <= uniform.min() < 2.05 < 2.95 < uniform.max() <= 3
    assert torch.equal(torch.tensor(warm[0].genes), weights(model))


def test_wrapping_twice_refines_once(toolbox):
    once = toolbox.individual()
    twice = toolbox.clone(once)
    toolbox.register("map", dn.lamarckian(toolbox.map, steps=3))
    toolbox.map(toolbox.evaluate, [once])
    toolbox.register("map", dn.lamarckian(toolbox.map, steps=3))
    toolbox.map(toolbox.evaluate, [twice])
    assert once == twice


def test_refinement_in_passes_counts_batches(toolbox, blobs):
    a = toolbox.individual()
    b = toolbox.clone(a)
    for individual, length in ((a, {"passes": 2}), (b, {"steps": 2 * len(blobs.train.x) // 10})):
        random.seed(0)
        dn.lamarckian(toolbox.map, batch_size=10, **length)(toolbox.evaluate, [individual])
    assert a == b


def test_refined_genes_stay_in_bounds_and_baldwin_keeps_none(toolbox):
    start = toolbox.individual()
    lamarck, baldwin = toolbox.clone(start), toolbox.clone(start)
    lamarckian_scores = dn.lamarckian(toolbox.map, lr=1)(toolbox.evaluate, [lamarck])
    assert (
        dn.lamarckian(toolbox.map, lr=1, write_back=False)(toolbox.evaluate, [baldwin])
        == lamarckian_scores
    )
    assert np.abs(lamarck.genes).max() == 1
    assert baldwin == start


def test_refinement_maps_other_functions_but_refuses_a_foreign_evaluate(toolbox):
    population, refine = toolbox.population(n=2), dn.lamarckian(toolbox.map)
    assert refine(toolbox.clone, population) == population
    with pytest.raises(dn.InputError, match="needs the evaluate"):
        refine(lambda each: toolbox.evaluate(each), population)


@pytest.mark.parametrize(
    ("model", "objective", "message"),
    [
        ("heaviside", "loss", "No gradient reaches 1.weight"),
        ("linear", dn.Objective(lambda out, y: (out.argmax(1) == y).float().mean()), "no gradient"),
        ("linear", dn.Objective(lambda out, y: out.numpy().sum()), "no gradient"),
    ],
)
def test_refinement_without_a_gradient_raises(blobs, model, objective, message):
    toolbox = dn.make_toolbox(dn.build_model(model, (5,), 3), blobs, objectives=[objective])
    with pytest.raises(dn.InputError, match=message):
        dn.lamarckian(toolbox.map)(toolbox.evaluate, toolbox.population(n=2))
