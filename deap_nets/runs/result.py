"""What a run gives back."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from deap import tools
from torch import nn

from deap_nets.data.arrays import Array
from deap_nets.data.targets import Target
from deap_nets.data.transforms import Transform
from deap_nets.errors import InputError
from deap_nets.forward.copying import copy_module
from deap_nets.forward.tiling import run_module
from deap_nets.genomes.individual import read_genes
from deap_nets.genomes.layout import Layout
from deap_nets.problems.supervised.outputs import Link, to_logits
from deap_nets.runs.archive import build_archive, get_archive_metrics
from deap_nets.runs.export import ModelSignature, export_model
from deap_nets.runs.front import Front
from deap_nets.system.pickles import set_public_module

if TYPE_CHECKING:
    import pandas as pd


@set_public_module
@dataclass(repr=False, eq=False, kw_only=True)
class Result:
    """A trained model with its figures and history, from `evolve`, `resume` or `load_run`."""

    # The model, or the reason why a run directory cannot rebuild it.
    network: nn.Module | InputError
    # The names of the parameters that are genes.
    evolved: list[str]
    transform: Transform
    target: Target
    settings: dict[str, Any]
    # The names of the model and of the data.
    origin: dict[str, str]
    logbook: tools.Logbook = field(default_factory=tools.Logbook)
    metrics: dict[str, float] = field(default_factory=dict)
    # A budget (generations, evaluations, time limit), patience, callback, interrupted,
    # terminated or unfinished.
    stopped: str = "unfinished"
    front: Front = field(default_factory=Front)
    # What the figures draw: held-out outputs and labels, and the first layer over time.
    arrays: dict[str, Array] = field(default_factory=dict)
    folder: Path | None = None
    # Whether a classifier's outputs are logits or probabilities.
    link: Link = "logits"
    # For the summary: the task in a few words, and sentences on what was filled or left out.
    task: str = ""
    notes: Sequence[str] = ()

    @property
    def model(self) -> nn.Module:
        """The best model on validation data, on the CPU and in evaluation mode."""
        if isinstance(self.network, InputError):
            raise self.network
        return self.network

    @property
    def classes(self) -> list[Any] | None:
        """The label of each output and of each column of `predict_proba`."""
        return self.target.classes

    @cached_property
    def archive(self) -> Any:
        """The pyribs archive of a run of `map-elites`, else None."""
        return build_archive(self.arrays)

    def export_model(self, path: str | Path, example_inputs: Any = None) -> ModelSignature:
        """Write the model for use without deap_nets, and return its inputs and outputs.

        Args:
            path: A file that ends in .onnx for ONNX, or in .pt2 for `torch.export`.
            example_inputs: A batch of inputs. Only the model of a black box needs one.
        """
        return export_model(self, path, example_inputs)

    def outputs(self, x: Any) -> torch.Tensor:
        """Return the model's outputs for inputs as `load_data` got them, or for a file of them."""
        return run_module(self.model, self.transform(x))

    def scores(self, x: Any) -> torch.Tensor:
        """Return `outputs`, for a classifier as one logit for each of `classes`."""
        return self.outputs(x) if self.classes is None else to_logits(self.outputs(x), self.link)

    def predict(self, x: Any) -> Array:
        """Return the original labels, or for regression numbers in the original unit."""
        return self.target.decode(self.scores(x))

    def predict_proba(self, x: Any) -> Array:
        """Return each row's probability for each of `classes`."""
        if self.classes is None:
            raise InputError("A regression has no class probabilities. Use predict.")
        return self.target.compute_probabilities(self.scores(x)).numpy()

    def to_model(self, individual: Any) -> nn.Module:
        """Return a new model with an individual's genes, such as a member of the front."""
        model = copy_module(self.model)
        Layout(model, self.evolved).write(model, torch.from_numpy(read_genes(individual)))
        return model

    def to_dataframe(self) -> "pd.DataFrame":  # noqa: UP037 (so that its signature can be read)
        """Return the history, one row for each logged generation."""
        import pandas as pd

        return pd.DataFrame(list(self.logbook))

    def __repr__(self) -> str:
        rows = self._format_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([r[0].ljust(widths[0]), *map(str.rjust, r[1:], widths[1:], strict=True)])
            for r in rows
        ]
        return "\n".join([*self._format_sentences(), *(lines if self.metrics else ())])

    def _repr_html_(self) -> str:
        head, *body = ([html.escape(cell) for cell in row] for row in self._format_table())
        rows = [f"<tr><th>{'</th><th>'.join(head)}</th></tr>"]
        rows += [f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body]
        sentences = "<br>".join(map(html.escape, self._format_sentences()))
        return f"<p>{sentences}</p><table>{''.join(rows)}</table>"

    def _format_sentences(self) -> list[str]:
        archive = get_archive_metrics(self.arrays)
        archive_format = "Archive: coverage {coverage:.1%}, QD score {qd_score:,.7g}"
        return [
            self._format_headline(),
            *([f"Task: {self.task}"] if self.task else []),
            *([archive_format.format_map(archive)] if archive else []),
            *self.notes,
        ]

    def _format_headline(self) -> str:
        if not (self.metrics or self.logbook):
            return f"{self.settings['algorithm']}: a model without its history"
        last = self.metrics or {**self.logbook[-1], "generations": self.logbook[-1]["generation"]}
        front = f"; front of {len(self.front)}" if self.front else ""
        return (
            f"{self.settings['algorithm']}: {last['generations']:,} generations, "
            f"{last['evaluations']:,} evaluations, {last['seconds']:.1f} s "
            f"(stopped: {self.stopped}{front})"
        )

    def _format_table(self) -> list[list[str]]:
        names = [key.removeprefix("train_") for key in self.metrics if key.startswith("train_")]
        splits = [
            s
            for s in ("train", "validation", "test")
            if names and f"{s}_{names[0]}" in self.metrics
        ]
        rows = [["", *splits]]
        for name in names:
            style = ".2%" if name == "accuracy" else ".4g"
            rows.append([name, *(format(self.metrics[f"{s}_{name}"], style) for s in splits)])
        return rows


@set_public_module
@dataclass(repr=False, eq=False, kw_only=True)
class DirectResult(Result):
    """The result of a black box or an environment. Nothing lies between it and its model."""

    is_policy: bool = False

    def outputs(self, x: Any) -> torch.Tensor:
        """Return the model's outputs or, for a batch of raw observations, a policy's actions."""
        model: Any = self.model
        if self.is_policy:
            return torch.from_numpy(model.predict(x))
        dtype = model.get_parameter(self.evolved[0]).dtype
        with torch.no_grad():
            return model(x if torch.is_tensor(x) else torch.tensor(np.asarray(x), dtype=dtype))

    def predict(self, x: Any) -> Array:
        """Return `outputs` as an array."""
        return self.outputs(x).numpy()

    def predict_proba(self, x: Any) -> Array:
        raise InputError("A run without a data set has no classes. Use predict.")
