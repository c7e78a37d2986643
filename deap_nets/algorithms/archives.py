"""Creating and filling pyribs' grid archive."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deap_nets.errors import build_missing_extra_error
from deap_nets.genomes.individual import Array
from deap_nets.genomes.scores import INFEASIBLE, Scores

# The prefix of the archive's keys in `Result.arrays`.
ARCHIVE_PREFIX = "archive"
# What an archive stores for each elite. pyribs maximises "objective", and "score" has the sign that
# the user's function returned.
ELITE_FIELDS = ("solution", "objective", "measures", "score")
# pyribs computes cell indices in int32. To prevent an overflow, a measure is clipped at this many
# times the width of its range beyond that range.
MAX_RANGE_EXCESS = 1000


def create_archive(
    shape: Sequence[int] | Array, ranges: Any, gene_count: int, **options: Any
) -> Any:
    """Return an empty `ribs.archives.GridArchive`. `options` go to its constructor."""
    try:
        from ribs.archives import GridArchive
    except ImportError as error:
        raise build_missing_extra_error("qd", "An archive of elites") from error
    return GridArchive(
        solution_dim=gene_count,
        dims=shape,
        ranges=ranges,
        solution_dtype=np.float32,
        extra_fields={"score": ((), np.float64)},
        **options,
    )


def add_candidates(archive: Any, solutions: Array, scores: Scores) -> dict[str, Array]:
    """Add the valid candidates, and return pyribs' "status" and "value" for every candidate."""
    fitness, measures = scores.fitness, np.asarray(scores.measures)
    is_valid = (fitness > -INFEASIBLE) & np.isfinite(measures).all(axis=1)
    add_info = {"status": np.zeros(len(scores), int), "value": np.full(len(scores), -INFEASIBLE)}
    if is_valid.any():
        margin = MAX_RANGE_EXCESS * archive.interval_size
        measures = measures.clip(archive.lower_bounds - margin, archive.upper_bounds + margin)
        valid_info = archive.add(
            solutions[is_valid],
            fitness[is_valid],
            measures[is_valid],
            score=scores.objectives[is_valid, 0],
        )
        for name, values in add_info.items():
            values[is_valid] = valid_info[name]
    return add_info


def restore_elites(archive: Any, elites: Mapping[str, Array]) -> None:
    """Add saved elites one by one, which preserves the order that `sample_elites` depends on."""
    for row in zip(*(elites[name] for name in ELITE_FIELDS), strict=True):
        archive.add_single(**dict(zip(ELITE_FIELDS, row, strict=True)))


def compute_archive_metrics(
    objectives: Array, cell_count: int, offset: float, direction: float
) -> dict[str, float]:
    """Return the coverage and the QD score. `offset` is a score times `direction`, 1 or -1."""
    return {
        "coverage": len(objectives) / cell_count,
        "qd_score": float(np.sum(objectives - offset)),
        "qd_score_offset": offset * direction,
    }
