"""The limits of a run, and how far it has come."""

from dataclasses import dataclass
from math import inf
from typing import Self

from deap_nets.algorithms.base import Progress
from deap_nets.config import Config

# With a time limit and another limit, schedules follow the clock only once it is this far ahead.
CLOCK_LEAD = 0.1
# Without any limit, schedules reach their halfway point after this many generations.
UNLIMITED_HORIZON = 300


@dataclass(frozen=True)
class Budget:
    """The limits of a run. Only an `Optimizer` may have none."""

    generations: float = inf
    evaluations: float = inf
    seconds: float = inf
    patience: float = inf

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Return the budget that the options set."""
        limits = config.generations, config.evaluations, config.time_limit, config.patience
        return cls(*(limit or inf for limit in limits))

    def get_progress(self, generations: int, evaluations: int, seconds: float) -> Progress:
        """Return the progress of the generation that follows those that are done."""
        generation, seconds_left = generations + 1, self.seconds - seconds
        has_count_limit = min(self.generations, self.evaluations) < inf
        if not has_count_limit and self.seconds == inf:
            return Progress(
                generation, generations / (generations + UNLIMITED_HORIZON), UNLIMITED_HORIZON
            )
        count_share = max(generations / self.generations, evaluations / self.evaluations)
        time_share = seconds / self.seconds
        if has_count_limit:
            time_share = (time_share - CLOCK_LEAD) / (1 - CLOCK_LEAD)
        if has_count_limit and count_share >= time_share:
            horizon = min(self.generations, self.evaluations * generation / max(evaluations, 1))
            return Progress(generation, count_share, horizon, seconds_left)
        return Progress(
            generation, min(1, time_share), generation / max(time_share, 1e-9), seconds_left
        )

    def get_stop_reason(
        self, generations: int, evaluations: int, seconds: float, generations_since_best: int = 0
    ) -> str | None:
        """Return the name of the limit that has been reached, if any."""
        if generations >= self.generations:
            return "generations"
        if max(evaluations, generations) >= self.evaluations:  # even if nothing is ever evaluated
            return "evaluations"
        if seconds >= self.seconds:
            return "time limit"
        return "patience" if generations_since_best >= self.patience else None
