"""Run directories of earlier formats. Releases up to 0.2.0 wrote format 1, and 0.3.0 format 2."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from deap_nets.algorithms.distribution import DistributionBasedAlgorithm
from deap_nets.genomes.individual import Genes, Individual
from deap_nets.genomes.serialization import Arrays, add_prefix, pack
from deap_nets.runs.selection import ModelSelector

_REFINEMENT_OPTIONS = {"steps", "passes", "refine_batch_size"}
# The current name of each attribute that a built-in algorithm stored under another in format 2.
_DISTRIBUTION_NAMES = {"centre": "mean", "tested": "reference", "boost": "sigma_multiplier"}
_RENAMED_ATTRIBUTES = {
    **dict.fromkeys(("ga", "es", "ars"), _DISTRIBUTION_NAMES),
    "cma": {**_DISTRIBUTION_NAMES, "normal": "_distribution"},
    "units": {**_DISTRIBUTION_NAMES, "mean": "moving_average", "rough": "is_nonsmooth"},
    "memetic": {"rate": "learning_rate"},
    "nsga2": {"rate": "learning_rate", "reference": "reference_point"},
}


def upgrade_format_1_config(config: dict[str, Any]) -> dict[str, Any]:
    """Write out the defaults that have changed since, so that the run continues as it began."""
    settings = dict(config["settings"])
    # Format 1 recorded "parents" only for the runs of "ga" that were really "steady-state".
    if settings["algorithm"] == "ga" and "parents" in settings:
        settings["algorithm"] = "steady-state"
    settings["conditioning"] = settings["algorithm"] in ("ga", "es") and not settings.get("bounds")
    if settings["algorithm"] == "memetic" or settings.keys() & _REFINEMENT_OPTIONS:
        settings.setdefault("lr", 0.005)
    if settings["algorithm"] == "nsga2" and settings.get("encoding", "real") == "real":
        settings.setdefault("crossover", "sbx")
    if config["target"]["classes"] is None:
        settings.setdefault("objectives", ["squared-error"])
    return config | {"format": 2, "settings": settings}


def upgrade_format_2_arrays(arrays: Arrays, config: Mapping[str, Any], evaluations: int) -> Arrays:
    """Return the arrays of a checkpoint under their current keys."""
    settings, upgraded = config["settings"], {}
    is_built_in = "algorithm" not in settings.get("pass_again", ())
    names = _RENAMED_ATTRIBUTES.get(settings["algorithm"], {}) if is_built_in else {}
    for key, array in arrays.items():
        if key.startswith("search/"):
            path = key.removeprefix("search/")
            if "normal" in names:  # "cma" nested its other attributes one level deeper
                path = path.removeprefix("search/")
            attribute, separator, rest = path.partition("/")
            key = f"algorithm/{names.get(attribute, attribute)}{separator}{rest}"
        upgraded[key] = array
    if "rough" in names:  # "units" stored as a list what is now a tensor, or None at the start
        noise_scales = json.loads(upgraded.pop("algorithm/least/json").tobytes())
        value = torch.tensor(noise_scales) if noise_scales else None
        upgraded |= add_prefix("algorithm", pack({"min_noise_scales": value}))
    if config.get("simulator") == "BlackBox":
        upgraded["problem/call_count"] = np.array(evaluations)
    return upgraded


def restore_format_1(saved: Arrays, selector: ModelSelector) -> None:
    """Give an algorithm its state. Scores are measured again: format 1 applied a softmax twice."""
    algorithm, problem = selector.algorithm, selector.problem

    def convert_genes(old: Genes) -> Genes:
        weights = (
            _expand_principal_components(old, saved, problem.layout) if "basis" in saved else old
        )
        return problem.codec.to_genes(np.array(weights))

    def read_individuals(name: str) -> list[Individual]:
        genomes = map(convert_genes, saved[name])
        return algorithm.scored([Individual(genes, problem.fitness_weights) for genes in genomes])

    state: dict[str, Any] = {"individuals": read_individuals("population")}
    if isinstance(algorithm, DistributionBasedAlgorithm):
        state["mean"] = problem.to_device(convert_genes(saved["centre"]))
        state["reference"] = read_individuals("tested")[0]
    state |= {name: list(saved[name]) for name in saved.keys() & {"positions", "velocities"}}
    if "boost" in saved:
        state["sigma_multiplier"] = saved["boost"].item()
    if "reference" in saved:
        state["reference_point"] = saved["reference"]
    if moments := {k.removeprefix("adam_"): v for k, v in saved.items() if k.startswith("adam_")}:
        state["moments"] = moments
    vars(algorithm).update(state)
    selector.best = selector.revalidate(selector.best)


def _expand_principal_components(genes: Genes, saved: Arrays, layout: Any) -> Genes:
    """In format 1, `ga` and `es` kept the first layer's weights for some components only."""
    basis, unit_count = saved["basis"].astype(float), next(iter(layout.shapes.values()))[0]
    ends = [unit_count * len(basis), unit_count * (len(basis) + 1)]
    reduced_weight, bias, other_layers = np.split(genes, ends)
    weight = reduced_weight.reshape(unit_count, -1) @ basis
    parts = [weight.ravel(), bias - weight @ saved["mean"], other_layers]
    return np.concatenate(parts, dtype=np.float32)
