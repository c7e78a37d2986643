"""Figures. Each function takes a result or a run directory, and returns what it drew."""

from deap_nets.plots.archive import archive
from deap_nets.plots.classification import confusion, roc
from deap_nets.plots.curves import compare, curves, diversity, hypervolume
from deap_nets.plots.diagrams import architecture, operator_spread
from deap_nets.plots.front import front
from deap_nets.plots.live import LiveCurves
from deap_nets.plots.regression import predictions
from deap_nets.plots.saving import save_comparison, save_figures
from deap_nets.plots.weights import weights, weights_animation

__all__ = [
    "LiveCurves",
    "architecture",
    "archive",
    "compare",
    "confusion",
    "curves",
    "diversity",
    "front",
    "hypervolume",
    "operator_spread",
    "predictions",
    "roc",
    "save_comparison",
    "save_figures",
    "weights",
    "weights_animation",
]
