"""The typed, read-only form of the options, from which problems, operators and runs are built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from deap_nets.options import Operator


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options that all algorithms share. `deap_nets.options` documents and validates them.

    None means that neither the user, a preset nor the algorithm has set the option.
    """

    seed: int = 0
    preset: str | None = None
    log_every: int | None = None

    objectives: Sequence[Any] | None = None
    batch_size: int | Literal["all"] | None = None
    bounds: Any = None
    init: Any = None
    parameters: Sequence[str] | None = None
    conditioning: bool = False
    memory_budget: float = 256
    encoding: str = "real"
    bits: int | None = None

    parents: str | Operator | None = None
    crossover: str | Operator | None = None
    crossover_eta: float | None = None
    mutation: str | Operator | None = None
    mutation_probability: float | None = None
    mutation_size: float | None = None
    mutation_eta: float | None = None

    hidden: Sequence[int] | None = None
    weights: str | None = None
    backbone: Any = None
    input_size: int | None = None
    pretrain_epochs: int | None = None
    augmentation: str | None = None
    last_block: bool = False

    generations: int | None = None
    evaluations: int | None = None
    time_limit: float | None = None
    patience: int | None = None
    checkpoint_every: float | None = None

    device: str = "cpu"
    workers: int | None = None
    scheduler: str | None = None
    processes: int | None = None

    # Whether the run uses a toolbox that the user passed in.
    toolbox: bool = False
    # All options by name, including the algorithm's own. Run directories store these.
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Return the configuration for validated options."""
        shared = {each.name: options[each.name] for each in fields(cls) if each.name in options}
        if "batch_size" in shared and shared["batch_size"] is None:
            shared["batch_size"] = "all"
        return cls(**shared, options=dict(options))

    def override(self, **options: Any) -> Self:
        """Return a copy in which these options are replaced."""
        return self.from_options({**self.options, **options})

    @property
    def is_warm_start(self) -> bool:
        """Whether the run starts from given weights rather than from random ones."""
        return self.init not in (None, "fresh", "uniform")

    @property
    def sample_count(self) -> int | None:
        """The rows or episodes in a batch, or None for all of them."""
        return self.batch_size if isinstance(self.batch_size, int) else None
