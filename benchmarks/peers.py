"""The same algorithm in other libraries. Each function returns one generation as a callable.

They need the `peers` extra. Each gets the faster of a plain loop and `vmap` to score with.
"""

import array
import logging
import random
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from common import create_timer
from deap import algorithms, base, creator, tools
from torch import Tensor, nn
from torch.func import functional_call, vmap
from workloads import BOUNDS, ETA, MUTATION_PROBABILITY, Workload

Score = Callable[[Tensor], Tensor]
Step = Callable[[], Any]
LOW, UP = BOUNDS
VMAP_VALUES = 2**28


def scorer(workload: Workload, measure: Callable[..., Tensor] = F.cross_entropy) -> Score:
    """Return the faster plain-torch function from a matrix of genomes to their scores."""
    model = deepcopy(workload.model).to(workload.device)
    x, y = (part.to(workload.device) for part in workload.data.train)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]

    def call(genes: Tensor) -> Tensor:
        parts = zip(shapes.items(), genes.split(sizes), strict=True)
        return measure(functional_call(model, {n: p.view(s) for (n, s), p in parts}, x), y)

    def assign(genes: Tensor) -> Tensor:
        torch.nn.utils.vector_to_parameters(genes, model.parameters())
        return measure(model(x), y)

    chunk = max(1, VMAP_VALUES // (len(x) * 256))
    ways = [lambda genomes: torch.stack([assign(genes) for genes in genomes])]
    ways.append(vmap(call, chunk_size=max(chunk, 25)))
    ways = [torch.no_grad()(way) for way in ways]
    trial = torch.rand(min(25, workload.population), workload.genes, device=workload.device)
    return min(ways, key=lambda way: create_timer(lambda: way(trial).sum().item(), 0.02)())


def refining(workload: Workload, score: Score, steps: int = 5) -> Score:
    """Add what no peer has: Adam steps for each genome, in a plain loop."""
    model, (x, y) = deepcopy(workload.model), workload.data.train

    def refine(genomes: Tensor) -> Tensor:
        refined = []
        for genes in genomes:
            torch.nn.utils.vector_to_parameters(genes.clone(), model.parameters())
            train(model, torch.optim.Adam(model.parameters()), [(x[:256], y[:256])] * steps)
            refined.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
        return score(torch.stack(refined).clamp(LOW, UP))

    return refine


@torch.enable_grad()
def train(model: nn.Module, adam: torch.optim.Adam, batches: Iterable[tuple[Tensor, ...]]) -> None:
    for x, y in batches:
        adam.zero_grad()
        F.cross_entropy(model(x), y).backward()
        adam.step()


def plain_adam(workload: Workload, _score: Score) -> Step:
    """An epoch in batches of 64, then the loss on the training and validation rows."""
    model, (x, y) = deepcopy(workload.model), workload.data.train
    adam = torch.optim.Adam(model.parameters(), fused=True)

    def epoch() -> list[float]:
        train(model, adam, ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(64)))
        with torch.no_grad():
            return [F.cross_entropy(model(s.x), s.y).item() for s in workload.data.splits.values()]

    return epoch


def evotorch_problem(genes: int, score: Score, **options: Any) -> Any:
    from evotorch import Problem

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    return Problem("min", score, solution_length=genes, vectorized=True, **options)


def pgpe(
    genes: int,
    score: Score,
    population: int,
    step: float = 1e-3,
    noise: float = 0.02,
    device: str = "cpu",
) -> Any:
    """EvoTorch's PGPE with Adam."""
    from evotorch.algorithms import PGPE

    return PGPE(
        evotorch_problem(genes, score, initial_bounds=(-0.01, 0.01), device=device),
        popsize=population,
        center_learning_rate=step,
        stdev_learning_rate=0.1,
        stdev_init=noise,
        optimizer="adam",
    )


def evotorch(workload: Workload, score: Score) -> Step:
    from evotorch import operators
    from evotorch.algorithms import GeneticAlgorithm

    problem = evotorch_problem(workload.genes, score, bounds=BOUNDS, device=workload.device)
    variation = [
        operators.SimulatedBinaryCrossOver(problem, tournament_size=3, eta=ETA),
        operators.PolynomialMutation(problem, eta=ETA, mutation_probability=MUTATION_PROBABILITY),
    ]
    algorithm = GeneticAlgorithm(
        problem, popsize=workload.population, operators=variation, re_evaluate=False
    )
    algorithm.step()
    return algorithm.step


def create_evox_workflow(algorithm: Any, score: Score, device: str) -> Any:
    from evox.core import Problem
    from evox.workflows import StdWorkflow

    class Scores(Problem):
        @torch.compiler.disable
        def evaluate(self, genomes: Tensor) -> Tensor:
            return score(genomes)

    workflow = StdWorkflow(algorithm, Scores(), device=torch.device(device))
    workflow.init_step()
    return workflow


def evox_pso(workload: Workload, score: Score) -> Step:
    from evox.algorithms import PSO

    ones = torch.ones(workload.genes)
    return create_evox_workflow(PSO(workload.population, LOW * ones, UP * ones), score, "cpu").step


def evox_workflow(workload: Workload, score: Score, objectives: int, compiled: bool) -> Any:
    """EvoX has no single-objective GA with these operators, so this is always its NSGA-II."""
    from evox.algorithms import NSGA2
    from evox.core import compile
    from evox.operators.crossover import simulated_binary
    from evox.operators.mutation import polynomial_mutation

    ones = torch.ones(workload.genes, device=workload.device)
    mutate = partial(polynomial_mutation, pro_m=MUTATION_PROBABILITY * workload.genes, dis_m=ETA)
    cross = partial(simulated_binary, dis_c=ETA)
    if compiled:
        mutate, cross = compile(mutate), compile(cross)
    algorithm = NSGA2(
        *(workload.population, objectives, LOW * ones, UP * ones),
        mutation_op=mutate,
        crossover_op=cross,
        device=ones.device,
    )
    return create_evox_workflow(
        algorithm, lambda genomes: score(genomes).view(-1, objectives), workload.device
    )


def evox(workload: Workload, score: Score, compiled: bool = False) -> Step:
    return evox_workflow(workload, score, 1, compiled).step


def pymoo_algorithm(workload: Workload, score: Score, objectives: int, seed: int = 0) -> Any:
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.algorithms.soo.nonconvex.ga import GA
    from pymoo.core.problem import Problem
    from pymoo.operators.crossover.sbx import SBX
    from pymoo.operators.mutation.pm import PM

    class Scores(Problem):
        def _evaluate(self, genomes: np.ndarray, out: dict[str, Any], *_: Any, **__: Any) -> None:
            out["F"] = score(torch.from_numpy(genomes).float()).double().numpy()

    algorithm = (GA if objectives == 1 else NSGA2)(
        pop_size=workload.population,
        crossover=SBX(eta=ETA, prob=1.0),
        mutation=PM(eta=ETA, prob=1.0, prob_var=MUTATION_PROBABILITY),
        eliminate_duplicates=False,
    )
    problem = Scores(n_var=workload.genes, n_obj=objectives, xl=LOW, xu=UP)
    algorithm.setup(problem, termination=("n_gen", 10**9), seed=seed)
    algorithm.next()
    return algorithm


def pymoo(workload: Workload, score: Score) -> Step:
    return pymoo_algorithm(workload, score, 1).next


def pygad(workload: Workload, score: Score) -> Step:
    """With uniform crossover and its random mutation, which are its faster operators."""
    import pygad

    size = workload.population
    algorithm = pygad.GA(
        num_generations=1,
        num_parents_mating=size,
        initial_population=np.random.uniform(LOW, UP, (size + 1, workload.genes)),
        fitness_func=lambda _ga, genomes, _rows: -score(torch.tensor(genomes).float()).numpy(),
        fitness_batch_size=size,
        parent_selection_type="tournament",
        crossover_type="uniform",
        mutation_num_genes=max(1, round(MUTATION_PROBABILITY * workload.genes)),
        suppress_warnings=True,
    )
    return algorithm.run


def stock_deap(workload: Workload, score: Score) -> Step:
    """`creator` arrays and DEAP's operators. Its loop crosses 70% of children and mutates 30%."""
    if not hasattr(creator, "Genome"):
        creator.create("Loss", base.Fitness, weights=(-1.0,))
        creator.create("Genome", array.array, typecode="f", fitness=creator.Loss)
    toolbox, size, limits = base.Toolbox(), workload.population, {"low": LOW, "up": UP}
    toolbox.register("mate", tools.cxSimulatedBinaryBounded, eta=ETA, **limits)
    toolbox.register(
        "mutate", tools.mutPolynomialBounded, eta=ETA, indpb=MUTATION_PROBABILITY, **limits
    )
    toolbox.register("select", tools.selBest)
    toolbox.register(
        "evaluate", lambda genes: score(torch.from_numpy(np.asarray(genes))[None]).tolist()
    )
    population = [creator.Genome(np.random.uniform(LOW, UP, workload.genes)) for _ in range(size)]
    random.seed(0)
    return partial(
        algorithms.eaMuPlusLambda, population, toolbox, size, size, 0.7, 0.3, 1, verbose=False
    )


PEERS: dict[str, Callable[[Workload, Score], Step]] = {
    "stock DEAP": stock_deap,
    "PyGAD": pygad,
    "pymoo": pymoo,
    "EvoX": evox,
    "EvoX compiled": partial(evox, compiled=True),
    "EvoTorch": evotorch,
}
