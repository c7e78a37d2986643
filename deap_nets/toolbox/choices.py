"""The operators that a toolbox's options name, or that the user passes."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from deap import base

from deap_nets import encodings, operators
from deap_nets.config import Config
from deap_nets.errors import InputError, warn_unused_option
from deap_nets.genomes.individual import read_genes, write_genes
from deap_nets.options import Operator

if TYPE_CHECKING:  # these import torch, which the command line's help does not wait for
    from deap_nets.genomes.codecs import Codec
    from deap_nets.problems.base import Problem

SELECTORS: dict[str, Operator] = {
    "roulette": operators.sel_roulette,
    "tournament": operators.sel_tournament,
    "truncation": operators.sel_truncation,
}
# The default probability that a gene mutates, without and with conditioning.
MUTATION_PROBABILITY, CONDITIONED_MUTATION_PROBABILITY = 0.01, 0.05
# For each named operator: its function, and the parameter that each option is passed as.
_NAMED_OPERATORS: dict[str, tuple[Operator, dict[str, str]]] = {
    "sbx": (operators.cx_sbx, {"crossover_eta": "eta"}),
    "uniform": (operators.cx_uniform, {}),
    "polynomial": (operators.mut_polynomial, {"mutation_eta": "eta"}),
    "gaussian": (operators.mut_gaussian, {"mutation_size": "sigma"}),
    "masked": (operators.mut_masked, {"mutation_size": "size"}),
}


def register_operators(toolbox: base.Toolbox, problem: Problem, config: Config) -> None:
    """Register `mate`, `mutate` and `select`."""
    toolbox.register("mate", _create_crossover(problem.codec, config))
    toolbox.register("mutate", _create_mutation(problem.codec, config))
    if len(problem.objectives) > 1 and config.parents is None:
        toolbox.register("select", operators.sel_nsga2)
    else:
        select = config.parents or "tournament"
        select = select if callable(select) else SELECTORS[select]
        toolbox.register("select", operators.sel_elitist, elites=1, select=select)


def warn_unused_operator_options(given: Collection[str], config: Config) -> None:
    """Warn of each given option that the chosen operators do not read."""
    crossover, mutation = (
        name if isinstance(name, str) else "own" for name in _choose_operators(config)
    )
    is_used = {
        "crossover": config.crossover != "sbx" or crossover == "sbx",
        "crossover_probability": crossover != "none",
        "mutation": mutation not in ("bits", "mask"),
        "mutation_probability": mutation != "own",
        "bits": config.encoding in ("binary", "gray"),
    }
    for name, (_, parameters) in _NAMED_OPERATORS.items():
        for option in parameters:
            is_used[option] = is_used.get(option, False) or name in (crossover, mutation)
    for option in sorted(is_used.keys() & given):
        if not is_used[option]:
            warn_unused_option(option, f"the crossover {crossover!r} and the mutation {mutation!r}")


def _choose_operators(config: Config) -> tuple[Any, Any]:
    """Return the crossover and the mutation, each as a name or as the user's function."""
    crossover = config.crossover or "sbx"
    mutation = config.mutation or ("polynomial" if config.bounds else "gaussian")
    if config.encoding != "real":
        is_mask = config.encoding == "mask"
        if not callable(crossover) and crossover != "none":
            crossover = "uniform" if is_mask else "bits"
        if not callable(mutation):
            mutation = "mask" if is_mask else "bits"
    return crossover, mutation


def _create_crossover(codec: Any, config: Config) -> Operator:
    crossover, _ = _choose_operators(config)
    if callable(crossover):
        return partial(_apply_and_repair, codec, crossover, 2)
    if crossover == "bits":
        return partial(encodings.cx_bits, encoding=codec.encoding)
    if crossover == "none":
        return _return_unchanged
    return _bind_options(crossover, config, **_get_bounds(codec) if crossover == "sbx" else {})


def _create_mutation(codec: Any, config: Config) -> Operator:
    _, mutation = _choose_operators(config)
    if callable(mutation):
        return partial(_apply_and_repair, codec, mutation, 1)
    if mutation == "polynomial" and not codec.bounds:
        raise InputError("Polynomial mutation needs bounds, such as (-1, 1).")
    is_whitened, probability = bool(codec.whitened_weight_names), config.mutation_probability
    if probability is None:  # a small genome gets one mutation for each child on average
        default = CONDITIONED_MUTATION_PROBABILITY if is_whitened else MUTATION_PROBABILITY
        probability = max(default, 1 / codec.layout.size)
    if is_whitened and mutation == "gaussian" and config.mutation_size is None:
        config = config.override(mutation_size=min(codec.layout.compute_scales().values()))
    operator: Operator
    if mutation == "bits":
        per_bit = 1 - (1 - probability) ** (1 / codec.encoding.bits)
        operator = partial(encodings.mut_flip_bits, encoding=codec.encoding, indpb=per_bit)
    elif mutation == "mask":
        operator = partial(operators.mut_prune, trained=codec.trained, indpb=probability)
    else:
        operator = _bind_options(mutation, config, indpb=probability, **_get_bounds(codec))
    return partial(_apply_and_repair, codec, operator, 1) if codec.has_fixed_genes else operator


def _bind_options(name: str, config: Config, **arguments: Any) -> Operator:
    function, parameters = _NAMED_OPERATORS[name]
    values = {parameter: getattr(config, option) for option, parameter in parameters.items()}
    return partial(function, **{k: v for k, v in values.items() if v is not None}, **arguments)


def _get_bounds(codec: Codec) -> dict[str, Any]:
    return dict(zip(("low", "up"), codec.bounds or (), strict=False))


def _apply_and_repair(
    codec: Codec, operator: Operator, child_count: int, *parents: Any
) -> tuple[Any, ...]:
    """Call an operator that does not know the bounds, and bring its children within them."""
    children = operator(*parents)
    if not isinstance(children, tuple | list) or len(children) != child_count:
        raise InputError(
            f"As in DEAP, {getattr(operator, '__name__', 'an operator')} must return a tuple of "
            f"{child_count} individual(s). It returned {children!r:.60}."
        )
    # A child may be a plain sequence, such as a slice of one parent joined to one of the other.
    genomes = [codec.repair_genes(read_genes(child).copy()) for child in children]
    pairs = zip(children, parents, strict=True)
    individuals = [child if hasattr(child, "fitness") else parent for child, parent in pairs]
    for individual, genes in zip(individuals, genomes, strict=True):
        write_genes(individual, genes)
    return tuple(individuals)


def _return_unchanged(*individuals: Any) -> tuple[Any, ...]:
    return individuals
