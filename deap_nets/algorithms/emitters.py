"""The pyribs emitters of `map-elites`, with a state that a checkpoint can hold."""

from collections.abc import Mapping
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from deap_nets.algorithms.cma import MAX_FULL_COVARIANCE_GENES
from deap_nets.genomes.individual import Array

# CMA-ME emitters create this share of a generation, in batches of about this size.
CMA_SHARE, CMA_BATCH_SIZE = 0.6, 30
# The iso-line emitter's isotropic noise as a multiple of sigma, and its noise along the line.
ISO_SIGMA_FACTOR, LINE_SIGMA = 0.2, 0.5
_STRATEGY_ATTRIBUTES = ("current_eval", "sigma", "mean", "pc", "ps")


class EmitterGroup:
    """CMA-ME emitters and one iso-line emitter, which together create `population` solutions.

    They start from random elites of `archive`, and draw all random numbers from `generator`.
    """

    def __init__(
        self, archive: Any, population: int, sigma: float, generator: np.random.Generator
    ) -> None:
        from ribs.emitters import EvolutionStrategyEmitter, IsoLineEmitter

        self._generator = generator
        self._strategies: list[Any] = []
        cma_count = max(1, round(CMA_SHARE * population / CMA_BATCH_SIZE))
        batch_size = max(2, round(CMA_SHARE * population / cma_count))
        means = archive.sample_elites(cma_count)["solution"]
        self._emitters: list[Any] = [
            EvolutionStrategyEmitter(
                archive, x0=mean, sigma0=sigma, batch_size=batch_size, es=self._create_strategy
            )
            for mean in means
        ]
        if remaining_count := population - cma_count * batch_size:
            iso_line_emitter = IsoLineEmitter(
                archive,
                x0=means[0],
                iso_sigma=ISO_SIGMA_FACTOR * sigma,
                line_sigma=LINE_SIGMA,
                batch_size=remaining_count,
                seed=generator,  # type: ignore[arg-type]
            )
            self._emitters.append(iso_line_emitter)

    def ask(self) -> Array:
        """Return a solution in each row."""
        return np.concatenate([emitter.ask() for emitter in self._emitters], dtype=np.float32)

    def tell(self, solutions: Array, add_info: Mapping[str, Array]) -> None:
        """Update each emitter from how much its solutions improved the archive."""
        edges = accumulate((emitter.batch_size for emitter in self._emitters), initial=0)
        for emitter, (start, stop) in zip(self._emitters, pairwise(edges), strict=True):
            # The emitters rank by `add_info` alone, but refuse the NaN of a failed candidate.
            emitter.tell(
                solutions[start:stop],
                objective=np.zeros(stop - start),
                measures=np.zeros((stop - start, emitter.archive.measure_dim)),
                add_info={name: values[start:stop] for name, values in add_info.items()},
            )

    def get_state(self) -> list[dict[str, Any]]:
        """Return the distribution of each CMA-ME emitter."""
        return [
            {
                "strategy": {name: getattr(strategy, name) for name in _STRATEGY_ATTRIBUTES},
                "covariance": {
                    name: value for name, value in vars(strategy.cov).items() if name != "dtype"
                },
            }
            for strategy in self._strategies
        ]

    def set_state(self, state: list[dict[str, Any]]) -> None:
        """Continue from a `get_state()`."""
        for strategy, saved in zip(self._strategies, state, strict=True):
            vars(strategy).update(saved["strategy"])
            vars(strategy.cov).update(saved["covariance"])

    def _create_strategy(self, **arguments: Any) -> Any:
        strategy_class = _get_strategy_class(arguments["solution_dim"] > MAX_FULL_COVARIANCE_GENES)
        strategy = strategy_class(**arguments | {"seed": self._generator, "dtype": np.float64})
        self._strategies.append(strategy)
        return strategy


@cache
def _get_strategy_class(is_separable: bool) -> type:
    """Return pyribs' CMA-ES without Numba, which takes seconds to compile its NumPy expressions."""
    from ribs.emitters.opt import CMAEvolutionStrategy, SeparableCMAEvolutionStrategy

    base = SeparableCMAEvolutionStrategy if is_separable else CMAEvolutionStrategy
    methods = {name: getattr(base, name) for name in vars(base)}
    uncompiled = {
        name: staticmethod(method.py_func)
        for name, method in methods.items()
        if hasattr(method, "py_func")
    }
    return type(base.__name__, (base,), uncompiled)
