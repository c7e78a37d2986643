"""Which weights of a language model evolve by default, and the noise that suits them.

Each parameter's noise is proportional to its root mean square. A matrix's noise is turned toward
its mean input, so that it shifts the layer's output in about the same way for every token. One
common factor then makes noise of size 1 change the model's predictions by `TARGET_DISTANCE`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deap_nets.config import Config
from deap_nets.genomes.codecs import Codec
from deap_nets.genomes.individual import Array
from deap_nets.genomes.layout import Layout, get_owner, has_transposed_weight
from deap_nets.genomes.serialization import add_prefix, strip_prefix

# The total variation distance between the next-token distributions with and without noise.
TARGET_DISTANCE = 0.15
INITIAL_FACTOR, CALIBRATION_STEPS, MAX_CORRECTION = 0.08, 4, 10.0


class LanguageModelLayout(Layout):
    """By default, the trainable matrices other than the embeddings and the output layer.

    Attributes:
        scales: The size of each parameter's noise.
        input_directions: Each matrix's mean input, scaled to have the effect of a random vector.
    """

    def __init__(self, module: Any, patterns: Sequence[str] | None = None) -> None:
        super().__init__(module, patterns or _list_inner_matrices(module))
        self.scales = super().compute_scales()
        self.input_directions: dict[str, Tensor] = {}
        for name in self.shapes:
            values = module.get_parameter(name).detach()
            norm = float(torch.linalg.vector_norm(values, dtype=torch.float32))
            # A parameter that starts at zero, such as LoRA's second matrix, keeps its usual scale.
            self.scales[name] = INITIAL_FACTOR * (norm / values.numel() ** 0.5 or self.scales[name])

    def compute_scales(self) -> dict[str, float]:
        return dict(self.scales)

    def get_input_directions(self) -> Mapping[str, Tensor]:
        return self.input_directions

    @contextmanager
    def measure_input_directions(self, module: nn.Module) -> Iterator[None]:
        """Set `input_directions` from the last position of each call that the block makes."""
        inputs: dict[str, list[Tensor]] = defaultdict(list)

        def record_input(name: str, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            last = arguments[0][:, -1] if arguments[0].ndim == 3 else arguments[0].flatten(0, -2)
            inputs[name].append(last.to("cpu", torch.float32, copy=True))

        with ExitStack() as exit_stack:
            for name, shape in self.shapes.items():
                layer = get_owner(module, name)
                if len(shape) == 2 and (
                    isinstance(layer, nn.Linear) or has_transposed_weight(layer)
                ):
                    hook = layer.register_forward_pre_hook(partial(record_input, name))
                    exit_stack.enter_context(hook)
            yield
        for name, parts in inputs.items():
            rows = torch.cat(parts)
            mean = rows.mean(dim=0)
            direction = mean * (rows.norm() / (rows @ mean).norm())
            if direction.isfinite().all():
                self.input_directions[name] = direction

    def calibrate_scales(self, measure_distance: Callable[[int], float]) -> None:
        """Adjust `scales` until the distance, measured for a noise seed, is near its target."""
        for step in range(CALIBRATION_STEPS):
            distance = np.nan_to_num(measure_distance(step), nan=1)
            ratio = np.clip(TARGET_DISTANCE / (distance + 1e-9), 1 / MAX_CORRECTION, MAX_CORRECTION)
            # The first two steps find the magnitude, and the others average over the seeds.
            correction = float(ratio) ** (1 / max(1, step))
            self.scales = {name: scale * correction for name, scale in self.scales.items()}


class LanguageModelCodec(Codec):
    """Keeps in the checkpoint what derives from the first model, which a resumed run lacks.

    Attributes:
        stores_first_model: Whether the first model's weights are needed during the run.
        is_calibrated: Whether the layout's scales and directions are final.
    """

    layout: LanguageModelLayout

    def __init__(
        self, layout: Layout, module: nn.Module, config: Config, stores_first_model: bool
    ) -> None:
        super().__init__(layout, module, config)
        self.stores_first_model, self.is_calibrated = stores_first_model, False

    def state(self) -> dict[str, Array]:
        layout = self.layout
        directions = {name: each.numpy() for name, each in layout.input_directions.items()}
        first_weights = {
            name: self.module.get_parameter(name).float().numpy(force=True)
            for name in (layout.shapes if self.stores_first_model else ())
        }
        return {
            "scales": np.array(list(layout.scales.values())),
            **add_prefix("input_directions", directions),
            **add_prefix("first_weights", first_weights),
        }

    def restore(self, saved: Mapping[str, Array]) -> None:
        layout, directions = self.layout, strip_prefix("input_directions", saved)
        layout.scales = dict(zip(layout.shapes, saved["scales"].tolist(), strict=True))
        layout.input_directions = {name: torch.tensor(each) for name, each in directions.items()}
        for name, values in strip_prefix("first_weights", saved).items():
            parameter = self.module.get_parameter(name)
            parameter.data = torch.tensor(values, dtype=parameter.dtype, device=parameter.device)
        self.is_calibrated = True


def _list_inner_matrices(module: Any) -> list[str]:
    output_layer = module.get_output_embeddings()
    owners = {name: get_owner(module, name) for name, _ in module.named_parameters()}
    return [
        name
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
        and parameter.ndim == 2
        and not (isinstance(owners[name], nn.Embedding) or owners[name] is output_layer)
    ]
