"""The pipeline from a data set's raw inputs to classes or to predictions in the original unit."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from deap_nets.data.targets import Target
from deap_nets.data.transforms import Transform
from deap_nets.forward.adapting import Adapter
from deap_nets.forward.trees import map_tensors
from deap_nets.problems.supervised.outputs import Link, to_logits
from deap_nets.runs.export.pipeline import Pipeline
from deap_nets.runs.export.preprocessing import create_preprocessor


class SupervisedPipeline(Pipeline):
    """Computes what `Result.predict` and `Result.predict_proba` return."""

    def __init__(self, model: nn.Module, transform: Transform, target: Target, link: Link) -> None:
        super().__init__()
        self.model, self.target, self.link = model, target, link
        self.preprocessor = create_preprocessor(transform)
        self.input_specs = self.preprocessor.describe_inputs()
        self.offset = nn.Buffer(torch.tensor(target.offset, dtype=torch.float64))
        self.scale = nn.Buffer(torch.tensor(target.scale, dtype=torch.float64))
        self.is_double = {each.dtype for each in model.parameters()} == {torch.float64}
        # The adapter probes the model with row indices. Afterwards, it gets the inputs themselves.
        sample = self._preprocess(*self.sample_inputs(4))
        if isinstance(sample, Tensor):
            self.adapter = Adapter(model, sample)
        else:
            self.adapter = Adapter(
                model, torch.arange(4), lambda rows: map_tensors(lambda part: part[rows], sample)
            )
            self.adapter.unpack = lambda inputs: inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.adapter(self._preprocess(*inputs))
        if self.target.classes is None:
            outputs = outputs.flatten(1) if self.scale.ndim else outputs
            predictions = outputs.double() * self.scale + self.offset
            return (predictions[:, 0] if predictions.shape[1:] == (1,) else predictions,)
        logits = to_logits(outputs, self.link)
        labels = (logits > 0).long() if self.target.is_multilabel else logits.argmax(dim=1)
        return labels, self.target.compute_probabilities(logits)

    def describe_outputs(self, output_count: int) -> dict[str, str]:
        target = self.target
        if target.classes is None:
            names = f" of {json.dumps(target.names, ensure_ascii=False)}" if target.names else ""
            return {"prediction": f"In the original unit{names}."}
        classes = json.dumps(
            target.get_class_names() if target.names else target.classes, ensure_ascii=False
        )
        if target.is_multilabel:
            labels = {"labels": f"0 or 1 for each of {classes}."}
        else:
            labels = {"class_index": f"An index in {classes}."}
        return labels | {"probabilities": "One for each class, in that order."}

    def sample_inputs(self, row_count: int) -> list[Tensor]:
        return self.preprocessor.sample_inputs(row_count)

    def _preprocess(self, *inputs: Tensor) -> Any:
        def convert(part: Tensor) -> Tensor:
            # The model gets a copy, since it may write to its input.
            return part.double() if self.is_double and part.is_floating_point() else part.clone()

        return map_tensors(convert, self.preprocessor(*inputs))
