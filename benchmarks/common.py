"""Interleaved timing, tables and cached results, for the scripts in this directory."""

import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

# EvoTorch 0.6.1 decorates two one-line helpers with this, which torch no longer has.
vars(torch.jit).setdefault("script", lambda function: function)

RESULTS = Path(os.environ.get("DEAP_NETS_RESULTS", Path(__file__).parent / "results"))
# Repeats a generation or a step, and returns its mean duration in seconds.
Timer = Callable[[], float]
BUDGET_STOP_REASONS = ("generations", "evaluations", "time limit")
TRIAL_SEED = 100  # no measured run uses it


def create_timer(step: Callable[[], Any], seconds: float = 0.4) -> Timer:
    """Warm `step` up, and return a timer that repeats it for about `seconds`."""
    step()

    def measure() -> float:
        start_time, count = time.perf_counter(), 0
        while count == 0 or time.perf_counter() - start_time < seconds:
            step()
            count += 1
        return (time.perf_counter() - start_time) / count

    return measure


def time_alternately(timers: dict[str, Timer], rounds: int = 3) -> dict[str, float]:
    """Call the timers alternately, and return each one's median in milliseconds."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, measure in timers.items():
            time.sleep(0.1)  # lets the previous timer's threads stop busy-waiting
            samples[name].append(measure())
    return {name: 1e3 * median(values) for name, values in samples.items()}


def load_or_compute(name: str, compute: Callable[[], Any]) -> Any:
    """Return the JSON value that is cached under `name`, computing and saving it if necessary."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        text = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())


def tune_settings(
    name: str, run_trial: Callable[..., float], choices: dict[str, Sequence[Any]]
) -> dict[str, Any]:
    """Return the settings with the highest trial score, by one pass of coordinate search.

    It starts from each setting's first value in `choices`. The scores are cached under `name`.
    """

    def get_score(settings: dict[str, Any]) -> float:
        key = ",".join(f"{setting}={value}" for setting, value in settings.items())
        return load_or_compute(f"{name}/{key}", lambda: run_trial(**settings))

    best = {setting: values[0] for setting, values in choices.items()}
    for setting, values in choices.items():
        best = max((best | {setting: value} for value in values), key=get_score)
    return best


def run_or_resume(name: str, model: Any, data: Any, **options: Any) -> Any:
    """Run `evolve` in the directory `RESULTS / name`, or resume or load the run that it holds."""
    import deap_nets as dn

    directory = RESULTS / name
    if not (directory / "config.json").exists():
        result = dn.evolve(model, data, out=directory, **options)
    elif (result := dn.load_run(directory)).stopped not in BUDGET_STOP_REASONS:
        result = dn.resume(directory, data=data)
    if result.stopped == "interrupted":
        raise SystemExit("Stopped. The same command continues from here.")
    return result


def format_percent(values: Iterable[float]) -> str:
    """Format fractions as their median and range."""
    low, *_, high = ordered = sorted([*values] * 2)
    spread = f" ({100 * low:.2f} to {100 * high:.2f})" if len(ordered) > 2 else ""
    return f"{100 * median(ordered):.2f}{spread}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(_format_cell, row))} |", flush=True)


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)
