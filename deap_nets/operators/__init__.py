"""Genetic operators with DEAP's calling conventions and parameter names.

Crossovers and mutations change their arguments in place and return them as a tuple. Every
operator draws from the global `random`, as DEAP's own do.
"""

from deap_nets.operators.crossover import cx_sbx, cx_uniform
from deap_nets.operators.mutation import mut_gaussian, mut_masked, mut_polynomial, mut_prune
from deap_nets.operators.selection import (
    sel_crowded,
    sel_elitist,
    sel_nsga2,
    sel_roulette,
    sel_tournament,
    sel_truncation,
)

__all__ = [
    "cx_sbx",
    "cx_uniform",
    "mut_gaussian",
    "mut_masked",
    "mut_polynomial",
    "mut_prune",
    "sel_crowded",
    "sel_elitist",
    "sel_nsga2",
    "sel_roulette",
    "sel_tournament",
    "sel_truncation",
]
