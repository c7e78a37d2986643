"""Partial ZCA whitening, which reduces the condition number of the first layer's inputs.

Each column is standardised with a scale that is robust to outliers. Each principal direction then
gets a share of the total variance. Most of that share follows the direction's own variance, and the
remainder is equal for all, since a direction of low variance may hold the signal.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deap_nets.system.blas import limit_numpy_threads
from deap_nets.system.products import matmul_transposed

MAX_SAMPLE_ROWS = 10_000
# A larger eigenproblem would delay the start of a run by many seconds.
MAX_DIRECTIONS = 2048
GRAM_TILE_ROWS = 2048
# A column's robust range is this quantile of its nonzero distances from the median.
RANGE_QUANTILE = 0.9
# During fitting, values are clipped at this multiple of the robust range.
CLIP_FACTOR = 4.0
# A direction's share grows with these powers of its columns' variance and of their correlation.
VARIANCE_EXPONENT, CORRELATION_EXPONENT = 0.75, 0.4
# The part of the total variance that is divided equally among the directions.
UNIFORM_SHARE, IMAGE_UNIFORM_SHARE = 0.1, 0.01
MIN_IMAGE_COLUMNS = 256
# In images, directions below this multiple of the mean variance are attenuated as noise.
IMAGE_NOISE_LEVEL = 0.7
# Inputs are not treated as images if that noise has this share of the explained target variance.
MAX_SIGNAL_IN_NOISE = 0.25
# Limits the gain of a direction that few rows have, such as a rare flag.
MAX_KURTOSIS = 30.0
# The relative variance that float32 rounding adds to every direction.
ROUNDING_VARIANCE = 1e-12


@dataclass(eq=False)
class Whitening:
    """Standardises rows as `(x - centre) * scale`, and then rescales them along some directions.

    Attributes:
        centre: Each column's centre.
        scale: Each column's inverse standard deviation.
        directions: Orthonormal directions, as rows.
        gains: The factor along each of the `directions`.
        rest: The factor along all other directions.
    """

    centre: Tensor
    scale: Tensor
    directions: Tensor
    gains: Tensor
    rest: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """Return the whitened rows of the matrix `x`."""
        centred = x - self.centre.to(x)
        if self._matrix is not None:
            return matmul_transposed(centred, self._matrix.to(x))
        return self._apply_gains(centred * self.scale.to(x), self.gains, self.rest)

    def fold(self, weights: Tensor) -> Tensor:
        """Convert rows of weights for whitened inputs to weights for `x - centre`."""
        return self._apply_gains(weights, self.gains, self.rest) * self.scale.to(weights)

    def unfold(self, weights: Tensor) -> Tensor:
        """Invert `fold`."""
        weights = weights * _invert_nonzero(self.scale).to(weights)
        return self._apply_gains(weights, _invert_nonzero(self.gains), _invert_nonzero(self.rest))

    @cached_property
    def _matrix(self) -> Tensor | None:
        """The transform of centred rows as one matrix, if that is cheaper than two products."""
        direction_count, column_count = self.directions.shape
        if column_count >= 2 * direction_count:
            return None
        matrix = matmul_transposed(self.directions.T * (self.gains - self.rest), self.directions.T)
        matrix.diagonal().add_(self.rest)
        return matrix * self.scale

    def _apply_gains(self, z: Tensor, gains: Tensor, rest: Tensor) -> Tensor:
        directions, rest = self.directions.to(z), rest.to(z)
        components = matmul_transposed(z, directions) * (gains.to(z) - rest)
        return torch.addcmul(matmul_transposed(components, directions.T), z, rest)


def fit_whitening(
    x: Tensor, y: Tensor | None, *, centre: bool, clip: bool, keep_null_space: bool
) -> Whitening:
    """Fit a whitening to training inputs.

    Args:
        x: A matrix of inputs on the CPU. Consecutive rows may belong to one target.
        y: The targets. They are only used to check that inputs which look like images behave like
            them. Without targets, no inputs are treated as images.
        centre: Whether to subtract the mean.
        clip: Whether to clip outliers while fitting.
        keep_null_space: Whether to keep directions in which no row varies. Weights along them
            drift and add noise on new rows, but a warm start needs them.
    """
    sample_size = MAX_SAMPLE_ROWS if x.shape[1] <= MAX_DIRECTIONS else MAX_DIRECTIONS
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:sample_size]
    rows = rows.sort().values
    sample, low, high = x[rows], x.amin(dim=0), x.amax(dim=0)
    median, robust_range = _compute_robust_range(sample, low, high, centre)
    is_pixel = _find_pixel_columns(sample, low, high) & (y is not None)
    while True:
        column_range = torch.where(is_pixel, high - low, robust_range)
        z = sample - median
        if clip:
            z.clamp_(-CLIP_FACTOR * column_range, CLIP_FACTOR * column_range)
        # Zeros are not counted, so a flag or a pixel keeps its scale however rarely it is set.
        std = _compute_nonzero_rms(z, column_range)
        std = torch.where(is_pixel, std[is_pixel].nanmedian(), std)
        scale = torch.where(column_range > 0, 1 / std, keep_null_space / median.abs().clamp(min=1))
        mean = z.mean(dim=0) * centre
        z.sub_(mean).mul_(scale)
        rounding = ROUNDING_VARIANCE * (1 + (median * scale) ** 2)
        directions, variances = _compute_principal_directions(z, rounding)
        components = matmul_transposed(z, directions)
        if y is None or not is_pixel.any():
            break
        if not _has_signal_in_noise(components, variances, y[rows * len(y) // len(x)]):
            break
        is_pixel = torch.zeros_like(is_pixel)  # fit again, as an ordinary table
    gains = _compute_gains(z, components, directions, variances, bool(is_pixel.any()))
    drops_null_space = len(sample) == len(x) and not keep_null_space
    rest = gains.new_zeros(()) if drops_null_space else gains.median().nan_to_num(1)
    return Whitening(median + mean, scale, directions, gains, rest)


def _compute_robust_range(
    sample: Tensor, low: Tensor, high: Tensor, centre: bool
) -> tuple[Tensor, Tensor]:
    """Return each column's median (0 without `centre`) and its robust range (0 if constant)."""
    columns = sample.T.clone(memory_format=torch.contiguous_format).numpy()
    columns.sort()
    medians = columns[:, len(sample) // 2] * centre
    columns -= medians[:, None]
    distances = np.abs(columns, out=columns)
    distances.sort()
    tail_counts = (np.count_nonzero(distances, axis=1) * (1 - RANGE_QUANTILE)).astype(int)
    quantile = torch.from_numpy(distances[np.arange(len(medians)), -1 - tail_counts])
    median = torch.from_numpy(medians)
    # A flag may be too rare to occur in the sample, so fall back on the range of all rows.
    return median, torch.where(quantile > 0, quantile, (high - median).maximum(median - low))


def _compute_nonzero_rms(z: Tensor, fallback: Tensor) -> Tensor:
    """Return the root mean square of each column's nonzero values, or `fallback` if it has none."""
    unit = torch.where(fallback > 0, fallback, 1)  # keeps the squares within float32's range
    squares = (z / unit).square_()
    rms = (squares.sum(dim=0) / squares.sign_().sum(dim=0)).sqrt() * unit
    return torch.where(rms > 0, rms, fallback)


def _find_pixel_columns(sample: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return a mask of the columns that share one range, if most do and they are not all flags."""
    starts_at_minimum = (low == low.min()) & (high > low)
    spans_range = starts_at_minimum & (high - low >= 0.9 * (high.max() - low.min()))
    is_image = len(low) >= MIN_IMAGE_COLUMNS and spans_range.sum() > len(low) / 2
    return starts_at_minimum & bool(is_image and ((sample > low) & (sample < high)).any())


def _has_signal_in_noise(components: Tensor, variances: Tensor, y: Tensor) -> bool:
    """Return whether the directions that would be attenuated in images predict the targets.

    This holds for min-max scaled spectra, for example. It compares the R² of a least-squares fit on
    those directions, corrected for chance, with that of a fit on the other directions.
    """
    is_class_index = y.ndim == 1 and not y.is_floating_point()
    targets = (F.one_hot(y) if is_class_index else y).reshape(len(y), -1).float()
    targets = targets - targets.mean(dim=0)
    r2 = (targets.T @ components).square().sum(dim=0) / (len(y) * variances)
    r2 /= targets.square().sum()
    is_noise = variances < IMAGE_NOISE_LEVEL * variances.mean()
    main_r2, free_row_count = r2[~is_noise].sum(), len(y) - 1 - (~is_noise).sum()
    noise_r2 = r2[is_noise].sum() - (1 - main_r2) * is_noise.sum() / free_row_count
    return bool(noise_r2 > MAX_SIGNAL_IN_NOISE * (main_r2 + noise_r2))


def _compute_principal_directions(z: Tensor, rounding: Tensor) -> tuple[Tensor, Tensor]:
    """Return the directions that vary by more than `rounding`, as rows, and their variances."""
    is_wide = z.shape[1] > len(z)
    variances, vectors = torch.linalg.eigh(_compute_gram_matrix(z.T if is_wide else z) / len(z))
    varies = variances > ROUNDING_VARIANCE * variances[-1]
    variances, directions = variances[varies], vectors.T[varies]
    if is_wide:
        directions = directions @ z.double() / (len(z) * variances[:, None]).sqrt()
    varies = variances > directions.square() @ rounding.double() / 100
    return directions[varies].float().contiguous(), variances[varies]


def _compute_gram_matrix(z: Tensor) -> Tensor:
    """Return `z.T @ z` in float64. NumPy exploits the symmetry, which halves the work."""
    tiles = (tile.double().numpy() for tile in z.split(GRAM_TILE_ROWS))
    with limit_numpy_threads():
        return torch.as_tensor(sum(tile.T @ tile for tile in tiles))


def _compute_gains(
    z: Tensor, components: Tensor, directions: Tensor, variances: Tensor, is_image: bool
) -> Tensor:
    """Return each direction's factor, such that the whitened variances sum to the column count."""
    expected = _estimate_population_variances(variances, len(z))
    if is_image:
        signal_share = expected / (expected + IMAGE_NOISE_LEVEL * expected.mean())
        shares, uniform_share = expected.sqrt() * signal_share**2, IMAGE_UNIFORM_SHARE
    else:
        # A direction has low variance if its columns are rarely set, or if they nearly cancel.
        column_variances = (directions.square() @ z.square().mean(dim=0)).double()
        correlations = expected / column_variances
        shares = column_variances**VARIANCE_EXPONENT * correlations**CORRELATION_EXPONENT
        uniform_share = UNIFORM_SHARE
    shares = (1 - uniform_share) * shares / shares.sum() + uniform_share / max(1, len(shares))
    kurtosis = (components / variances.sqrt().float()).square_().square_().mean(dim=0)
    squared_gains = shares / expected.maximum(variances * kurtosis / MAX_KURTOSIS)
    if len(shares):
        squared_gains = squared_gains.maximum((shares / expected).min())
    return (squared_gains * z.shape[1] / (squared_gains * variances).sum()).sqrt().float()


def _estimate_population_variances(variances: Tensor, row_count: int) -> Tensor:
    """Estimate each principal direction's variance on new rows (Ledoit and Péché, 2011).

    With few rows per column, some sample variances are low by chance. Amplifying those directions
    would overfit.
    """
    points = variances * complex(1, row_count ** (-1 / 3))
    stieltjes = (1 / (variances - points[:, None])).sum(dim=1)
    stieltjes -= (row_count - len(variances)) / points
    return 1 / (variances * (stieltjes / row_count).abs() ** 2)


def _invert_nonzero(factors: Tensor) -> Tensor:
    return torch.where(factors > 0, 1 / factors, 0)
