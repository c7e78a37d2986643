"""The results of slow calls since the last checkpoint, which a resumed run does not repeat."""

import hashlib
from collections import defaultdict
from contextlib import suppress

from deap_nets.genomes.individual import Genes
from deap_nets.system.journal import Journal

# Repeating a faster call costs about as much as recording it.
MIN_RECORDED_SECONDS = 0.005


class CallCache:
    """A resumed run proposes the same candidates again, so genes and seed identify a call."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._unused: dict[str, list[list[float]]] = defaultdict(list)

    def load(self) -> None:
        """Read the calls that an earlier process recorded."""
        for key, outputs in self.journal.read_new_records():
            self._unused[key].append(outputs)

    def pop(self, genes: Genes, seed: int) -> list[float] | None:
        """Return the outputs of a recorded call. Each serves once, so a repeat is a new call."""
        recorded = self._unused.get(_compute_key(genes, seed)) if self._unused else None
        return recorded.pop(0) if recorded else None

    def record(self, genes: Genes, seed: int, outputs: list[float], seconds: float) -> None:
        """Record a call if it was slow."""
        if seconds >= MIN_RECORDED_SECONDS:
            with suppress(FileNotFoundError):  # a worker on another machine lacks the directory
                self.journal.append([_compute_key(genes, seed), outputs], sync=False)


def _compute_key(genes: Genes, seed: int) -> str:
    return f"{hashlib.sha256(genes.data).hexdigest()[:32]}-{seed}"
