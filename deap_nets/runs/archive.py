"""The archive of a `map-elites` run, from the arrays of its result."""

from collections.abc import Mapping
from typing import Any

from deap_nets.algorithms.archives import (
    ARCHIVE_PREFIX,
    compute_archive_metrics,
    create_archive,
    restore_elites,
)
from deap_nets.genomes.individual import Array
from deap_nets.genomes.serialization import strip_prefix


def build_archive(result_arrays: Mapping[str, Array]) -> Any:
    """Return a new `ribs.archives.GridArchive` with a run's elites, or None if it kept none."""
    if not (arrays := strip_prefix(ARCHIVE_PREFIX, result_arrays)):
        return None
    gene_count, offset = arrays["solution"].shape[1], arrays["qd_score_offset"].item()
    archive = create_archive(arrays["shape"], arrays["ranges"], gene_count, qd_score_offset=offset)
    restore_elites(archive, arrays)
    return archive


def get_archive_metrics(result_arrays: Mapping[str, Array]) -> dict[str, float]:
    """Return the coverage and the QD score of a run's final archive, if it has one."""
    if not (arrays := strip_prefix(ARCHIVE_PREFIX, result_arrays)):
        return {}
    cell_count, offset = arrays["shape"].prod().item(), arrays["qd_score_offset"].item()
    direction = arrays["direction"].item()
    return compute_archive_metrics(arrays["objective"], cell_count, offset, direction)
