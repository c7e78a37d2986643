"""Export a trained model to a file that runs without deap_nets."""

from deap_nets.runs.export.exporter import export_model
from deap_nets.runs.export.signature import ModelSignature

__all__ = ["ModelSignature", "export_model"]
