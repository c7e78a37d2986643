"""Build the problem of fitting a model to a data set."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import nn

from deap_nets.config import Config
from deap_nets.data.dataset import Dataset
from deap_nets.errors import InputError
from deap_nets.genomes.codecs import choose_codec
from deap_nets.genomes.individual import Array, Genes
from deap_nets.genomes.whitening import Whitening
from deap_nets.problems.batches import Batch
from deap_nets.problems.constraints import split_constraints
from deap_nets.problems.objectives import (
    ACCURACY,
    LOSS,
    SCALED_ERROR,
    SQUARED_ERROR,
    Objective,
)
from deap_nets.problems.supervised import batch_norm, descent, gradients
from deap_nets.problems.supervised.chunking import ChunkPlanner
from deap_nets.problems.supervised.conditioning import (
    BoundaryLayers,
    WhiteningLayer,
    compute_target_moments,
)
from deap_nets.problems.supervised.gradient_estimation import NodeGradientEstimator
from deap_nets.problems.supervised.matching import SAMPLE_ROWS, match_inputs, match_targets
from deap_nets.problems.supervised.objective_evaluator import (
    ObjectiveEvaluator,
    get_growth_order,
    needs_all_outputs,
)
from deap_nets.problems.supervised.outliers import downweight_outliers
from deap_nets.problems.supervised.outputs import detect_link
from deap_nets.problems.supervised.report import build_report, describe_task, get_targets
from deap_nets.problems.supervised.sample_store import SampleStore
from deap_nets.problems.supervised.scoring import DatasetScorer
from deap_nets.system.devices import find_device
from deap_nets.system.memory import raise_mmap_threshold

# A linear regression with this many rows for each column hardly overfits.
MIN_ROWS_PER_COLUMN = 10
# This many validation rows rank models reliably by themselves.
SUFFICIENT_VALIDATION_ROWS = 1000


class SupervisedProblem(DatasetScorer):
    """A model, a data set and the objectives that are computed on it.

    Args:
        model: The module whose weights evolve. It is copied, and never modified.
        data: The data set. Only `report` reads its test rows.
        config: The run's configuration.
        saved: The codec's `state()`, if a run is being resumed.

    Raises:
        InputError: If the model, the data and the objectives do not fit each other.
    """

    kind = "data set"

    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module,
        data: Dataset,
        config: Config,
        saved: Mapping[str, Array] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, got {type(model).__name__}.")
        raise_mmap_threshold()
        self.device = find_device(config.device)
        network, data = match_inputs(model, data, self.device, config.parameters)
        self.network, self.layout = network, network.layout
        self.codec = choose_codec(self.layout, network.module, config)
        self.codec.restore(saved or {})
        self._configure_objectives(data, config)
        self.task, self.notes = describe_task(self.data), list(data.notes)
        self._uncalibrated_layers: list[str] = []
        if saved is None:
            self._initialize_batch_norm()
        keep_raw_inputs = self.objective_evaluator.to_model_inputs is not None
        self.sample_store = SampleStore(self.data, network, keep_raw_inputs)
        if config.conditioning:
            self._apply_conditioning(saved)
        self.training_share = self._compute_training_share()
        self.chunk_planner = ChunkPlanner(
            max_values=int(config.memory_budget * 1e6 / 4),
            width=network.width,
            kept_output_count=prod(network.output_shape) * needs_all_outputs(self.reported),
            is_cpu=self.device.type == "cpu",
            is_loop=network.path == "loop",
            has_stem=bool(self.sample_store.stem),
            mixes_rows=network.mixes_rows,
        )

    def calibrate(self, genes: Genes) -> None:
        if not self._uncalibrated_layers:
            return
        weights = torch.from_numpy(self.codec.to_weights(genes))
        model = self.network.copy_with_weights(weights).to(self.device)
        with self.network.use_exact_kernels():
            batch_norm.calibrate_layers(model, self._uncalibrated_layers, self._sample_inputs())
        for name in self._uncalibrated_layers:
            buffers = self.network.module.get_submodule(name).buffers()
            for buffer, value in zip(buffers, model.get_submodule(name).buffers(), strict=True):
                buffer.copy_(value)
        self._uncalibrated_layers = []

    def to_model(self, weights: Genes) -> nn.Module:
        return self.network.to_model(torch.from_numpy(weights))

    def report(self, model: nn.Module) -> tuple[dict[str, float], dict[str, Array]]:
        weights = self.layout.read(model)
        return build_report(
            model, weights, self.data, self.objective_evaluator, self.reported, self.device
        )

    def count_report_samples(self) -> int:
        return sum(len(split.y) for split in self.data.splits.values())

    def create_gradient_estimator(self) -> NodeGradientEstimator:
        """See `PerSampleScores`."""
        return NodeGradientEstimator(self)

    def get_differentiable_objective(self, objective: str | Objective | None = None) -> Objective:
        return gradients.get_differentiable_objective(self, objective)

    def run_adam(
        self,
        genomes: Sequence[Genes],
        objective: Objective,
        steps: Sequence[tuple[Batch | None, float | Array]],
        moments: dict[str, Array] | None = None,
        decay: float | Array = 0.0,
        damping: float = 0.0,
    ) -> tuple[Array, dict[str, Array]]:
        return descent.run_adam(self, genomes, objective, steps, moments, decay, damping)

    def _configure_objectives(self, data: Dataset, config: Config) -> None:
        """Set the objectives, the constraints, their evaluator and the data in matching form."""
        output_shape, default = self.network.output_shape, LOSS
        if data.classes is None:
            default = SQUARED_ERROR if data.outputs == 1 else SCALED_ERROR
        listed = config.objectives or [default]
        self.objectives, self.constraints = split_constraints(listed, default)
        constrained = [each.objective for each in self.constraints]
        scored = [*self.objectives, *constrained]
        self.data = data = match_targets(data, output_shape, scored)
        if data.classes is None:
            self.objective_evaluator = ObjectiveEvaluator(
                target_std=compute_target_moments(data.train.y)[1]
            )
            also_reported = [SQUARED_ERROR] if SCALED_ERROR in self.objectives else []
        else:
            link = detect_link(self.network, data.train.x[:SAMPLE_ROWS].to(self.device))
            is_multilabel, also_reported = data.target.is_multilabel, [ACCURACY]
            self.objective_evaluator = ObjectiveEvaluator(
                link="sigmoids" if is_multilabel and link == "probabilities" else link,
                has_float_labels=prod(output_shape) == 1 or is_multilabel,
                is_multilabel=is_multilabel,
            )
        self.reported = tuple(dict.fromkeys([*scored, *also_reported]))
        self.objective_evaluator.constrained_objectives = constrained
        if any("inputs" in each.extras for each in scored):
            self.objective_evaluator.to_model_inputs = data.transform.to_model_inputs
        if output_shape == (1,) and data.train.y.ndim == 1:
            weights = self.layout.read(self.network.module)
            self.objective_evaluator.detect_target_shapes(
                scored, get_targets(data, "train"), weights
            )

    def _compute_training_share(self) -> float:
        """Return the training score's weight in selecting the returned model.

        A few validation rows often favour a half-trained model. A linear regression with many rows
        for each column hardly overfits, so its training rows count as well.
        """
        train_count, validation_count = self.count_samples(None), self.count_samples("validation")
        layers = [stage.layer for stage in self.network.stages]
        if self.data.classes or list(map(type, layers)) != [nn.Linear]:
            return 0.0
        if validation_count >= SUFFICIENT_VALIDATION_ROWS or not self.objectives[0].is_row_mean:
            return 0.0
        if train_count < MIN_ROWS_PER_COLUMN * layers[0].in_features:
            return 0.0
        return train_count / (train_count + validation_count)

    def _sample_inputs(self) -> torch.Tensor:
        x = self.data.train.x
        return x[batch_norm.sample_row_indices(len(x), self.network.stem_width)].to(self.device)

    def _initialize_batch_norm(self) -> None:
        """Give batch normalisation layers without statistics those of the training rows."""
        module = self.network.module
        if not (names := batch_norm.find_uncalibrated_layers(module)):
            return
        with self.network.use_exact_kernels():
            if self.codec.init == "model":
                compute_cost = partial(self._compute_validation_cost, module)
                batch_norm.calibrate_unless_worse(
                    module, names, self._sample_inputs(), compute_cost
                )
            else:  # `calibrate` repeats this with the first genome's weights
                batch_norm.calibrate_layers(module, names, self._sample_inputs())
                self._uncalibrated_layers = names

    @torch.no_grad()
    def _compute_validation_cost(self, module: nn.Module) -> float:
        """Return the first objective on a sample of validation rows, as a value to minimise."""
        x, objective = self.data.validation.x, self.objectives[0]
        rows = batch_norm.sample_row_indices(len(x), self.network.stem_width)
        tiles = [(module(x[rows].to(self.device)).cpu()[None], slice(None))]
        targets, weights = get_targets(self.data, "validation")[rows], self.layout.read(module)
        (score,) = self.objective_evaluator([objective], tiles, targets, lambda: weights[None])
        return -self.fitness_weights[0] * float(score)

    def _apply_conditioning(self, saved: Mapping[str, Array] | None) -> None:
        if self.codec.bounds:
            raise InputError("bounds refer to the real weights, so they rule out conditioning.")
        sample = self.data.train.x[:SAMPLE_ROWS].to(self.device)
        layers = BoundaryLayers(self.network, self.codec, sample)
        is_warm_start = self.codec.init != "fresh" or saved is not None
        codec = layers.build_codec(self.sample_store.get_preprocessed_rows(), is_warm_start, saved)
        self.codec, self.rescaling = codec, codec.rescaling
        if self.objective_evaluator.target_std is not None:
            self.target_scale = float(self.objective_evaluator.target_std.max())
        if codec.whitening:
            if not self.sample_store.stem and len(layers.input_shape) == 1:
                self._downweight_outliers(codec.whitening)
            layer = WhiteningLayer(codec.whitening, layers.input_shape, layers.feature_axis)
            self.sample_store.add_preprocessing(layer)

    def _downweight_outliers(self, whitening: Whitening) -> None:
        needs_exact_outputs = self.constraints or self.objective_evaluator.to_model_inputs
        # A regression keeps full weights in training. From its outliers, least squares learns
        # not to extrapolate along their column, which the test rows' outliers need.
        for name in ("train", "validation") if self.data.classes else ("validation",):
            limit_distance = name == "train" and not needs_exact_outputs
            samples = downweight_outliers(self.sample_store.splits[name], whitening, limit_distance)
            self.sample_store.splits[name], weights = samples, samples.y.outlier_weights
            if weights is not None and any(map(get_growth_order, self.objectives)):
                split_name = "training" if name == "train" else name
                self.notes = [
                    *self.notes,
                    f"{int((weights < 1).sum()):,} {split_name} row(s) with an extreme input had "
                    "a reduced weight in the loss.",
                ]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"data": None}  # never send test rows to a worker
