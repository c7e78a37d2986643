"""A module as a function of genomes."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal

import torch
from torch import Tensor, nn

from deap_nets.errors import InputError
from deap_nets.forward import stacked
from deap_nets.forward.adapting import Adapter, Unpack, remove_adapter
from deap_nets.forward.candidate_weights import Parameters, count_candidates
from deap_nets.forward.copying import (
    HALF_DTYPES,
    copy_evolving_part,
    copy_module,
    refresh_weights,
    upcast_half_precision,
)
from deap_nets.forward.population import PopulationModule
from deap_nets.forward.probing import mixes_rows, outputs_match, probe_module
from deap_nets.forward.recording import record_chain
from deap_nets.forward.tracing import trace_chain
from deap_nets.genomes.layout import Layout
from deap_nets.system.devices import use_exact_cudnn

Forward = Callable[[Tensor], Tensor]
Path = Literal["stacked", "vmap", "loop"]
_SLOW_UNDER_VMAP = (nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention)


class Network:
    """A private copy of a module, in evaluation mode, that runs many genomes at once.

    It takes the fastest `path` that reproduces the module's own outputs on `sample`. Frozen
    layers below the first evolving one form the `stem`, which all genomes share. Whatever the
    module takes and returns, its copy in `module` maps one tensor to one; see `Adapter`.
    """

    def __init__(
        self,
        module: nn.Module,
        sample: Tensor,
        parameters: Sequence[str] | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        check_dtypes(module)
        self.module = copy_evolving_part(module, parameters).to(sample.device).eval()
        self._half_dtypes = upcast_half_precision(self.module)
        Adapter(self.module, sample, unpack).install()
        self.device = sample.device
        self._is_recurrent = any(isinstance(part, nn.RNNBase) for part in self.module.modules())
        outputs, self.width = probe_module(self.module, sample)
        self.output_shape = tuple(outputs.shape[1:])
        self.mixes_rows = mixes_rows(self.module, sample, outputs)
        self.layout = Layout(self.module, parameters)
        self.trainable = [name for name, p in self.module.named_parameters() if p.requires_grad]
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name in self.layout.shapes)
        self.population = PopulationModule(self.module, self.layout)
        self.stem = nn.Sequential()
        self.stages: list[stacked.Stage] = []
        self.path: Path = "loop"
        with torch.no_grad(), self.use_exact_kernels(), warnings.catch_warnings(action="ignore"):
            # Where vmap lacks a rule it loops anyway, and warns at every call.
            warnings.filterwarnings("error", "There is a performance drop")
            self._select_path(sample)
            self.stem_width = self.width
            layers = nn.Sequential(*(layer for stage in self.stages for layer in stage.layers))
            # What follows the stem, as a module that shares its layers with the whole.
            self.tail: nn.Module = layers or self.module
            if self.stem:
                self.width = probe_module(self.tail, self.stem(sample.clone()))[1]
        self.has_convolutions = any(
            isinstance(each, nn.modules.conv._ConvNd) for each in layers.modules()
        )

    @property
    def has_serial_kernels(self) -> bool:
        """Whether `bind` without gradients runs compiled code that uses only one thread."""
        return any(stage.pooling for stage in self.stages)

    def use_exact_kernels(self) -> AbstractContextManager[None]:
        """Return the context to run the network and its gradient in."""
        # cuDNN's recurrent layers need contiguous weights, and training mode for gradients.
        return use_exact_cudnn(self.device, enabled=not self._is_recurrent)

    def bind(self, parameters: Parameters) -> Forward:
        """Return the function from the stem's output to outputs (genomes, rows, ...)."""
        if self.path != "stacked":
            return self.population.bind_shared_inputs(parameters, vectorize=self.path == "vmap")
        forward = stacked.bind_stages(self.stages, parameters, count_candidates(parameters))
        return lambda x: forward(x).mT

    def bind_one(self, parameters: dict[str, Tensor]) -> Forward:
        """Return `bind` for one genome's parameters, which runs the module's own layers."""
        values = {id(self.module.get_parameter(name)): each for name, each in parameters.items()}

        def forward(x: Tensor) -> Tensor:
            with self.population.vectorized.slots.substitute(values):
                return self.tail(x.clone())[None]  # it may write to its input

        return forward

    def copy_with_weights(self, weights: Tensor) -> nn.Module:
        """Return a copy of `module` that holds `weights`, on the CPU."""
        model = copy_module(self.module).cpu()
        self.layout.write(model, weights)
        return model

    @torch.inference_mode(False)
    def to_model(self, weights: Tensor) -> nn.Module:
        """Return a new module like the user's own that holds `weights`, on the CPU."""
        model = self.copy_with_weights(weights)
        remove_adapter(model)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            tensor.data = tensor.to(self._half_dtypes.get(name, tensor.dtype))
        refresh_weights(model)
        for name in self.trainable:
            model.get_parameter(name).requires_grad_(True)
        return model

    def sample_trial_genomes(self, count: int, size: float = 1.0) -> Tensor:
        """Return the module's weights plus seeded noise, for trial runs."""
        current, scales = self.layout.read(self.module), self.layout.compute_scales().values()
        noise = torch.randn(count, len(current), generator=torch.Generator().manual_seed(0))
        return (current + size * noise * self.layout.expand_per_gene(scales)).to(self.device)

    def _map_ids_to_names(self) -> dict[int, str]:
        return {id(self.module.get_parameter(name)): name for name in self.layout.shapes}

    def _select_path(self, sample: Tensor) -> None:
        parameters = self.layout.unpack(self.sample_trial_genomes(3))
        expected = self.bind(parameters)(sample)
        for path in self._prepare_fast_paths(sample):
            self.path = path
            try:
                if outputs_match(self.bind(parameters)(self.stem(sample.clone())), expected):
                    return
            except Exception:  # the loop is the fallback for any failure of the user's code
                pass
            self.path, self.stem, self.stages = "loop", nn.Sequential(), []

    def _prepare_fast_paths(self, sample: Tensor) -> list[Path]:
        paths: list[Path] = []
        names = self._map_ids_to_names()
        chain = []
        if not self.mixes_rows:
            chain = trace_chain(self.module) or record_chain(self.module, names, sample) or []
        evolves = [any(id(p) in names for p in layer.parameters()) for layer in chain]
        if any(evolves):
            first = evolves.index(True)
            stem = nn.Sequential(*chain[:first])
            try:
                stages = stacked.plan_stages(chain[first:], names, stem(sample.clone()))
            except Exception:  # a reshape that mixes rows, a tuple, or a layer with a second input
                stages = None
            if stages:
                self.stem, self.stages = stem, stages
                paths.append("stacked")
        # Frozen layers cost vmap nothing extra, and below the evolving ones it runs them once.
        is_slow = any(
            isinstance(part, _SLOW_UNDER_VMAP) and any(id(p) in names for p in part.parameters())
            for part in self.module.modules()
        )
        return paths if is_slow and sample.is_cpu else [*paths, "vmap"]


def check_dtypes(module: nn.Module) -> None:
    """Check that float32 genes can hold the module's weights.

    Raises:
        InputError: If torch's default type is not float32, or a trainable parameter is neither
            float32, bfloat16 nor float16.
    """
    if (default := torch.get_default_dtype()) != torch.float32:
        raise InputError(
            f"Genes are float32 and torch's default type is {default}. First call "
            "torch.set_default_dtype(torch.float32), and .float() on a model that is already built."
        )
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}
    if unsupported := dtypes - {torch.float32, *HALF_DTYPES}:
        raise InputError(
            f"Genes are float32 and the model has {unsupported.pop()}. Use model.float()."
        )
