"""Split the work of scoring into blocks of genomes and tiles of rows.

Rounding depends on the sizes, so they depend on the problem alone, never on the worker count.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import ceil

from deap_nets.forward.tiling import MIN_TILE_ROWS, TILE_VALUES, split_into_tiles

# Above this many multiply-adds, blocks are limited in size so that a cluster can share them.
HEAVY_MULTIPLY_ADDS, MAX_HEAVY_BLOCK_SIZE = 4e9, 25
# Perturbations are cheap to send, so above this many they are split for this many workers.
PERTURBATION_MULTIPLY_ADDS, WORKER_COUNT = 2e9, 8
# The cost of one activation in multiply-adds. It accounts for convolutions, which have few genes.
ACTIVATION_COST = 25
MAX_BLOCK_GENES = 2**21
# With fewer units in a block, reading the rows takes longer than multiplying them.
MIN_BLOCK_UNITS = 80
MAX_STEM_ROWS = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class ChunkPlanner:
    """Keeps each block and tile within the memory budget, and on a CPU within the cache.

    Attributes:
        max_values: The memory budget, in float32 values.
        width: The number of values in a row at the model's widest layer.
        kept_output_count: The outputs of a row that are kept until its whole batch is done.
        is_cpu: Whether the model runs on the CPU.
        is_loop: Whether the genomes run one at a time.
        has_stem: Whether uncached preprocessing runs on each tile.
        mixes_rows: Whether a row's outputs depend on other rows, which rules out tiles.
    """

    max_values: int
    width: int
    kept_output_count: int
    is_cpu: bool
    is_loop: bool
    has_stem: bool
    mixes_rows: bool

    @lru_cache(maxsize=16)  # noqa: B019 (the instance is a few numbers, so keeping it is harmless)
    def plan_blocks(
        self,
        candidate_count: int,
        gene_count: int,
        row_count: int,
        step_count: int = 1,
        unshared_count: int | None = None,
    ) -> list[slice]:
        """Split candidates into blocks of nearly equal size.

        Args:
            candidate_count: The number of candidates.
            gene_count: The number of values that each one stores.
            row_count: The number of rows in a batch.
            step_count: The number of batches that each candidate processes.
            unshared_count: For perturbations of one mean, the number of weights whose products
                with a row are computed separately for each candidate.
        """
        min_tile_values = MIN_TILE_ROWS * self.width
        values_per_candidate = 2 * (gene_count + row_count * self.kept_output_count)
        size = max(1, self.max_values // (values_per_candidate + min_tile_values))
        if self.is_cpu:
            cached_size = max(MAX_BLOCK_GENES // gene_count, ceil(MIN_BLOCK_UNITS / self.width))
            size = min(size, cached_size, max(8, TILE_VALUES // min_tile_values))
            row_cost = max(gene_count, ACTIVATION_COST * self.width)
            if candidate_count * row_count * step_count * row_cost > HEAVY_MULTIPLY_ADDS:
                size = min(size, MAX_HEAVY_BLOCK_SIZE)
        block_count = max(1, ceil(candidate_count / size))
        if self.is_cpu and unshared_count is not None:
            row_cost = unshared_count + ACTIVATION_COST * self.width
            if candidate_count * row_count * row_cost > PERTURBATION_MULTIPLY_ADDS:
                block_count = min(candidate_count, WORKER_COUNT * ceil(block_count / WORKER_COUNT))
        edges = [candidate_count * index // block_count for index in range(block_count + 1)]
        return [slice(*pair) for pair in pairwise(edges)]

    def plan_tiles(self, genome_count: int, row_count: int) -> list[slice]:
        """Split `row_count` rows into the tiles on which a block of `genome_count` is scored."""
        width = self.width * (1 if self.is_loop else genome_count)
        max_values = self.max_values // 4
        if self.is_cpu and not self.is_loop:
            max_values = min(max_values, TILE_VALUES)
        if self.has_stem:
            max_values = min(max_values, MAX_STEM_ROWS * width)
        return split_into_tiles(row_count, 0 if self.mixes_rows else width, max_values)
