"""A scikit-learn classifier and a regressor."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import Tags, check_random_state
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor, nn

from deap_nets.config import Config
from deap_nets.data.arrays import Array
from deap_nets.data.dataset import Dataset
from deap_nets.data.loading import infer_pixel_transform
from deap_nets.data.options import DataOptions
from deap_nets.data.splitting import split_rows
from deap_nets.data.targets import Target, fit_target
from deap_nets.data.transforms import Integers, Standardize
from deap_nets.data.weights import to_weights
from deap_nets.errors import InputError
from deap_nets.evolution import evolve
from deap_nets.forward.copying import copy_module
from deap_nets.forward.tiling import run_module
from deap_nets.models.named import resolve_model
from deap_nets.options import validate_options
from deap_nets.problems.supervised.matching import reads_integers
from deap_nets.problems.supervised.outputs import to_logits
from deap_nets.runs.result import Result
from deap_nets.system.memory import require_memory
from deap_nets.system.pickles import set_public_module
from deap_nets.system.randomness import GLOBAL_RNG_LOCK, share_global_generators

# With fewer validation rows than this, the training rows select the model.
MIN_VALIDATION_ROWS = 10
# With fewer rows than this, a second run trains on the validation rows too.
MAX_REFIT_ROWS = 5000
_INPUT_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "allow_nd": True}
_EVOLVE_PARAMETERS = (
    "hidden",
    "algorithm",
    "objectives",
    "population",
    "generations",
    "time_limit",
)


class _Evolutionary(BaseEstimator):
    def __init__(
        self,
        model: nn.Module | str = "linear",
        *,
        hidden: Sequence[int] | None = None,
        algorithm: str | None = None,
        objectives: Sequence[Any] | None = None,
        population: int | None = None,
        generations: int | None = None,
        time_limit: float | None = None,
        validation_fraction: float = 0.15,
        options: dict[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.model = model
        self.hidden = hidden
        self.algorithm = algorithm
        self.objectives = objectives
        self.population = population
        self.generations = generations
        self.time_limit = time_limit
        self.validation_fraction = validation_fraction
        self.options = options
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def _evolve(self, X: Any, y: Array, target: Target, weights: Array | None) -> Self:
        validate_options(DataOptions, {"validation": self.validation_fraction})
        X, seed = _to_dense(X), int(check_random_state(self.random_state).randint(2**31 - 1))
        train, validation, weights = self._split_rows(X, y, target, weights, seed)
        self.scaler_ = self._fit_scaler(X[train], None if weights is None else weights[train])

        def run_evolution(train: Array, validation: Array, **overrides: Any) -> Result:
            splits = [
                (
                    self.scaler_.transform(X[rows]),
                    y[rows],
                    *([] if weights is None else [weights[rows]]),
                )
                for rows in (train, validation)
            ]
            data = Dataset(train=splits[0], validation=splits[1], target=target)
            options: dict[str, Any] = {name: getattr(self, name) for name in _EVOLVE_PARAMETERS}
            options |= {"seed": seed, "progress": False, **(self.options or {})}
            result = evolve(self.model, data, **options | overrides)
            if result.stopped == "interrupted":  # a grid search has to stop too
                raise KeyboardInterrupt
            return result

        self.result_ = run_evolution(train, validation)
        all_rows = np.union1d(train, validation)
        best_generation = self.result_.metrics["best_generation"]
        is_default = not any((self.algorithm, self.objectives, self.time_limit, self.options))
        if is_default and best_generation and len(train) < len(all_rows) < MAX_REFIT_ROWS:
            self.result_ = run_evolution(
                all_rows, all_rows, callback=lambda state: state.generation >= best_generation
            )
        return self

    def _split_rows(
        self, X: Array, y: Array, target: Target, weights: Array | None, seed: int
    ) -> tuple[Array, Array, Array | None]:
        """Return the rows to train on, those to validate on, and any weights still to apply."""
        rows = np.arange(len(X)) if weights is None else np.flatnonzero(weights)
        min_row_count = MIN_VALIDATION_ROWS / self.validation_fraction
        if len(rows) >= min_row_count:
            fractions, stratify = {"validation": self.validation_fraction}, y.dtype.kind == "i"
            parts = split_rows(y[rows], fractions, seed, stratify and not target.is_multilabel)
            return rows[parts["train"]], rows[parts["validation"]], weights
        # Repeating and sorting makes an integer weight equivalent to that many copies of a row.
        if weights is not None and not (weights % 1).any() and weights.sum() < min_row_count:
            rows, weights = rows.repeat(weights[rows].astype(int)), None
        rows = np.array(sorted(rows, key=lambda row: (y[row].tolist(), X[row].tolist())))
        return rows, rows, weights

    def _fit_scaler(self, X: Array, weights: Array | None) -> Any:
        """Return the transformer of columns, of images or sequences, or of unscaled indices."""
        if self._reads_indices(X):
            return _wrap_as_transformer(Integers(shape=X.shape[1:]))
        if X.ndim == 2:
            return StandardScaler().set_output(transform="default").fit(X, sample_weight=weights)
        if self.model == "cnn" or (self.options or {}).get("backbone"):
            if pixels := infer_pixel_transform(X):
                return _wrap_as_transformer(pixels)
            planes = _wrap_as_transformer(_as_planes)
            return make_pipeline(planes, _wrap_as_transformer(Standardize.fit(_as_planes(X)))).fit(
                X[:1]
            )
        return _wrap_as_transformer(Standardize.fit(X))

    def _reads_indices(self, X: Array) -> bool:
        if (isinstance(self.model, str) and ":" not in self.model) or (X % 1).any():
            return False
        with GLOBAL_RNG_LOCK, share_global_generators():
            return reads_integers(
                resolve_model(self.model, None, Config()), torch.zeros(2, *X.shape[1:])
            )

    def _compute_outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        X = _to_dense(validate_data(self, X, reset=False, **_INPUT_CHECKS))
        x = self.scaler_.transform(X if X.dtype == np.uint8 else X.astype(np.float64))
        # In float64 a row's outputs do not depend on the other rows of the batch.
        with suppress(InputError):  # the model's own code may require float32
            return run_module(copy_module(self.result_.model).double(), torch.as_tensor(x)).double()
        return self.result_.outputs(x).double()


@set_public_module
class EvolutionaryClassifier(ClassifierMixin, _Evolutionary):
    """A network trained by evolution, for Pipeline, GridSearchCV and cross_val_score.

    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> EvolutionaryClassifier(random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True

    `X` is a table, which may be sparse, or images, or token ids for a model that reads those. The
    features are standardised. On under 5,000 rows, the default algorithm runs a second time on all
    rows, up to the generation that the validation rows selected. A parameter that is None has the
    default of `evolve`.

    Args:
        model: A module, or a model's name.
        hidden: The layer sizes of a named model.
        algorithm: The name of the algorithm.
        objectives: The objectives to optimise.
        population: The population size.
        generations: The maximum number of generations.
        time_limit: The maximum number of seconds.
        validation_fraction: The fraction of rows that select the returned model.
        class_weight: A dict of weights by label, or "balanced".
        options: Any further options of `evolve`.
        random_state: The seed or generator of the split and of the run.

    Attributes:
        classes_: The label of each column of `predict_proba`.
        scaler_: The transformer from `X` to the model's inputs.
        result_: The `Result` of the last run.
    """

    class_weight: Any = None

    def __init__(
        self,
        model: nn.Module | str = "linear",
        *,
        hidden: Sequence[int] | None = None,
        algorithm: str | None = None,
        objectives: Sequence[Any] | None = None,
        population: int | None = None,
        generations: int | None = None,
        time_limit: float | None = None,
        validation_fraction: float = 0.15,
        class_weight: Any = None,
        options: dict[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            model,
            hidden=hidden,
            algorithm=algorithm,
            objectives=objectives,
            population=population,
            generations=generations,
            time_limit=time_limit,
            validation_fraction=validation_fraction,
            options=options,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Evolve a classifier.

        Args:
            X: The inputs.
            y: A label for each row, or a column of 0 and 1 for each label.
            sample_weight: A non-negative weight for each row.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: The data or a parameter is invalid.
        """
        X, y = validate_data(self, X, y, multi_output=True, **_INPUT_CHECKS)
        y = _to_dense(y)
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        check_classification_targets(y)
        weights = None if sample_weight is None else to_weights(sample_weight, len(y))
        if self.class_weight is not None:
            weights = compute_sample_weight(self.class_weight, y) * (
                1 if weights is None else weights
            )
        if y.ndim == 2:
            target, self._label_type = fit_target(y, "multilabel"), y.dtype
            self.classes_ = np.arange(y.shape[1])
            return self._evolve(X, y, target, weights)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("The data has only one class, and a classifier needs two.")
        return self._evolve(X, codes, Target(list(range(len(self.classes_)))), weights)

    def predict_proba(self, X: Any) -> Array:
        """Return each row's probability for each of `classes_`."""
        logits = to_logits(self._compute_outputs(X), self.result_.link)
        return self.result_.target.compute_probabilities(logits[:, : len(self.classes_)]).numpy()

    def predict(self, X: Any) -> Array:
        """Return each row's most probable label, or 0 or 1 for each of several labels."""
        probabilities = self.predict_proba(X)
        if self.result_.target.is_multilabel:
            return (probabilities > 0.5).astype(self._label_type)
        return self.classes_[probabilities.argmax(axis=1)]


@set_public_module
class EvolutionaryRegressor(RegressorMixin, _Evolutionary):
    """A regressor with the parameters of `EvolutionaryClassifier`, except `class_weight`.

    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> EvolutionaryRegressor(random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.35
    True
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Evolve a regressor.

        Args:
            X: The inputs.
            y: A number for each row, or a column for each target.
            sample_weight: A non-negative weight for each row.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: The data or a parameter is invalid.
        """
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_INPUT_CHECKS)
        weights = None if sample_weight is None else to_weights(sample_weight, X.shape[0])
        self._target_shape = y.shape[1:]
        return self._evolve(X, _to_dense(y).astype(np.float64), Target(), weights)

    def predict(self, X: Any) -> Array:
        """Return each row's targets."""
        return self._compute_outputs(X).numpy().reshape(-1, *self._target_shape)


def _to_dense(values: Any) -> Array:
    if sparse.issparse(values):
        require_memory(np.prod(values.shape) * 32, "The dense table", "Keep fewer columns.")
        return values.toarray()
    return values


def _as_planes(images: Array) -> Array:
    """Return images with channels first. Pickled estimators refer to this function by name."""
    if images.ndim == 3:
        return images[:, None]
    return np.moveaxis(images, -1, 1) if images.shape[-1] in (1, 3) else images


def _wrap_as_transformer(function: Any) -> FunctionTransformer:
    return FunctionTransformer(function).set_output(transform="default")
