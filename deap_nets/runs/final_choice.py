"""The end of a run: its Pareto front, and the last word on the model that it returns."""

import warnings

from deap_nets.algorithms.base import Population
from deap_nets.genomes.individual import read_genes
from deap_nets.genomes.scores import INFEASIBLE
from deap_nets.operators.selection import sort_by_fitness, sort_into_fronts
from deap_nets.runs.front import Front, Member
from deap_nets.runs.selection import ModelSelector
from deap_nets.runs.temperature_scaling import apply_temperature_scaling


def build_front(selector: ModelSelector) -> Front:
    """Return the population's distinct non-dominated members, with their validation scores."""
    problem = selector.problem
    if len(problem.objectives) < 2 or not (
        fronts := sort_into_fronts(_get_final_population(selector))
    ):
        return Front()
    feasible = {e.fitness.wvalues: e for e in fronts[0] if e.fitness.wvalues[0] > -INFEASIBLE}
    if not (individuals := sort_by_fitness(list(feasible.values()))):
        return Front()
    names = [objective.name for objective in problem.reported]
    members = [
        Member.create(
            problem.codec.to_weights(read_genes(individual)),
            problem.fitness_weights,
            individual.fitness.values,
            dict(zip(names, scores, strict=True)),
        )
        for individual, scores in zip(individuals, selector.validate(individuals), strict=True)
    ]
    return Front(members, names[: len(problem.objectives)])


def choose_final_model(selector: ModelSelector, front: Front, generation: int) -> None:
    """Let the front's best member compete with the logged champions, and calibrate the winner."""
    if front:
        name, sign = front.objectives[0], selector.problem.fitness_weights[0]
        member = max(front, key=lambda each: sign * each.validation[name])
        selector.offer(read_genes(member), member.validation[name], generation)
    selector.settle_incumbent()
    apply_temperature_scaling(selector)
    if selector.problem.constraints and selector.winner.score <= -INFEASIBLE:
        warnings.warn(
            "No model met the constraints on the training rows, so this is the one that came "
            "closest. Loosen them, or raise the budget.",
            stacklevel=2,
        )


def _get_final_population(selector: ModelSelector) -> Population:
    """Evaluate on all training rows, unless `batch_size` is set and there is no constraint."""
    algorithm = selector.algorithm
    keeps_batch = algorithm.config.batch_size is not None and not selector.problem.constraints
    if keeps_batch or not algorithm.current_batch:
        return list(algorithm.individuals)
    with algorithm.toolbox.evaluator.use_batch(None):
        return algorithm.scored(algorithm.individuals)
