"""Bounds as DEAP's operators take them: one number for all genes, or a sequence of one for each."""

from collections.abc import Sequence, Sized
from math import isfinite
from typing import Any

import numpy as np

from deap_nets.errors import InputError
from deap_nets.genomes.individual import Genes

Bound = float | Sequence[float] | Genes
_NUMBERS = (float, int)


def validate_bounds(low: Bound, up: Bound, genes: Sized, finite: bool = False) -> tuple[Any, Any]:
    """Return two floats or two float32 arrays, as the kernels need them."""
    if isinstance(low, _NUMBERS) and isinstance(up, _NUMBERS):
        low, up = float(low), float(up)
        is_ordered, is_finite = low < up, isfinite(up - low)
    else:
        if wrong := {np.shape(low), np.shape(up)} - {(), (len(genes),)}:
            raise InputError(f"There are {len(genes):,} genes, and bounds of shape {wrong.pop()}.")
        low, up = (np.full(len(genes), bound, np.float32) for bound in (low, up))
        is_ordered, is_finite = bool((low < up).all()), bool(np.isfinite(up - low).all())
    if not is_ordered:
        raise InputError(f"Bounds need low < up, got low={low} and up={up}.")
    if finite and not is_finite:
        raise InputError("Polynomial mutation needs finite bounds, such as low=-1 and up=1.")
    return low, up
