"""`compare`: several methods with several seeds, on one problem or on several."""

import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deap_nets.comparison.differences import describe_implicit_differences
from deap_nets.comparison.directory import METHODS, PROBLEMS, StudyDirectory
from deap_nets.comparison.methods import Method, Methods, parse_methods, require_distinct_names
from deap_nets.comparison.metrics import choose_metric, is_maximized
from deap_nets.comparison.multi_problem import MultiProblemStudy
from deap_nets.comparison.scheduling import (
    Job,
    Outcome,
    StudyContext,
    run_in_pool,
    run_on_cluster,
    run_sequentially,
)
from deap_nets.comparison.study import Study
from deap_nets.comparison.verification import register_method
from deap_nets.config import Config
from deap_nets.errors import InputError, build_unknown_name_error
from deap_nets.options import WorkerOptions
from deap_nets.problems.simulation import Simulator
from deap_nets.problems.supervised.matching import require_dataset
from deap_nets.runs import settings
from deap_nets.runs.workers import open_cluster
from deap_nets.system.devices import limit_torch_threads
from deap_nets.system.progress import create_progress_bar


def compare(
    model: nn.Module | str,
    data: Any,
    methods: Methods,
    *,
    seeds: int | Iterable[int] = 5,
    metric: str | Mapping[str, str] | None = None,
    baseline: str | None = None,
    out: str | Path | None = None,
    verify: bool = True,
    figures: bool = True,
    progress: bool = True,
    client: Any = None,
    threads: int | None = None,
    **options: Any,
) -> Study | MultiProblemStudy:
    """Run each method with each seed, and test the differences between the methods.

    >>> from deap_nets import load_data
    >>> study = compare("linear", load_data("digits"), ["ga", "es"], seeds=2, generations=5)
    >>> study.to_dataframe()["method"].tolist()
    ['ga', 'ga', 'es', 'es']

    Args:
        model: A module or a model's name, as for `evolve`.
        data: A data set, a `BlackBox` or an `Environment`, or a dict from names to several of
            these. A value of that dict may be a pair `(model, data)`, which replaces `model`.
        methods: A list of algorithms, or a dict from names to algorithms or to dicts of
            `evolve`'s options. A method's options may include a `model`.
        seeds: The number of seeds, counted from 0, or a list of seeds.
        metric: The key of `Result.metrics` to compare, or a dict from problem names to keys.
            The default is the test accuracy, or else the first objective on test data.
        baseline: The method that the others are tested against. The default is the first.
        out: A directory for the runs, tables and figures. Its runs are reused or continued.
        verify: Whether to check that the runs in `out` are reproducible before reusing them.
        figures: Whether to save figures in `out`.
        progress: Whether to show progress bars.
        client: A Dask client whose workers make the runs.
        threads: The torch threads of each run. The default is 1, or all under a time limit.
        **options: Options of `evolve` for all methods, above all the budget. `processes`,
            `workers` and `scheduler` say where runs are made in parallel.

    Returns:
        A `Study`, or a `MultiProblemStudy` if `data` is a dict.

    Raises:
        InputError: If an argument is invalid, or if `out` holds runs of a method that were
            made with other options, data or code.
    """
    worker_options = settings.validate_run_options(
        {name: options.pop(name) for name in options.keys() & WorkerOptions.__annotations__}
    )
    if not (threads is None or (isinstance(threads, int) and threads > 0)):
        raise InputError(f"threads must be a whole number of at least 1, got {threads!r}.")
    runner = _StudyRunner(
        seeds=_parse_seeds(seeds),
        directory=None if out is None else StudyDirectory(out),
        verify=verify,
        formats=("png", "pdf") if figures else (),
        threads=threads,
        run_options=worker_options | {"client": client, "progress": progress},
    )
    if not isinstance(data, Mapping):
        return runner.run(_parse_problem(model, data, methods, options, metric, baseline))

    if not data:
        raise InputError("data is an empty dict. Give at least one problem.")
    require_distinct_names(list(map(str, data)), "problem")
    metrics = metric if isinstance(metric, Mapping) else dict.fromkeys(data, metric)
    for name in metrics.keys() - data.keys():
        raise build_unknown_name_error("problem", name, map(str, data))
    problems = {}
    for name, entry in data.items():
        is_pair = isinstance(entry, tuple) and len(entry) == 2
        own_model, own_data = entry if is_pair else (model, entry)
        problems[str(name)] = _parse_problem(
            own_model, own_data, methods, options, metrics.get(name), baseline
        )
    return runner.run_several(problems)


@dataclass(frozen=True)
class _Problem:
    """The validated arguments for the study of one problem."""

    data: Any
    methods: dict[str, Method]
    metric: str | None
    baseline: str


@dataclass(frozen=True, kw_only=True)
class _StudyRunner:
    """The arguments of `compare` that all problems share."""

    seeds: list[int]
    directory: StudyDirectory | None
    verify: bool
    formats: tuple[str, ...]
    threads: int | None
    run_options: dict[str, Any]

    def run_several(self, problems: Mapping[str, _Problem]) -> MultiProblemStudy:
        """Run the study of each problem in its own subdirectory, and rank the methods."""
        directory, studies, maximize = self.directory, {}, {}
        with ExitStack() as exit_stack:
            if directory:
                exit_stack.enter_context(directory.lock(PROBLEMS))
            for name, problem in problems.items():
                subdirectory = directory and StudyDirectory(directory.get_problem_path(name))
                studies[name] = replace(self, directory=subdirectory).run(problem)
                maximize[name] = is_maximized(
                    studies[name].metric, problem.data, problem.methods.values()
                )
            study = MultiProblemStudy(studies, maximize)
            if directory:
                study.save(directory.path, self.formats)
        return study

    def run(self, problem: _Problem) -> Study:
        """Make the runs of one problem that are not yet saved, and return all of them."""
        directory, methods = self.directory, problem.methods
        # The order is seed by seed, so that a machine that slows down affects every method.
        jobs = [
            Job(name, seed, directory.get_run_path(name, seed) if directory else None)
            for seed in self.seeds
            for name in methods
        ]
        with ExitStack() as exit_stack:
            if directory:
                exit_stack.enter_context(directory.lock(METHODS))
                with limit_torch_threads(self._get_thread_count(problem)):
                    for method in methods.values():
                        register_method(directory, method, problem.data, self.verify)
            results = {
                job: result
                for job in jobs
                if job.path and (result := methods[job.method].load_finished_run(job.path))
            }
            pending, issued_warnings = [job for job in jobs if job not in results], set[Any]()
            progress_bar = exit_stack.enter_context(
                create_progress_bar(
                    "runs", self.run_options["progress"], total=len(jobs), initial=len(results)
                )
            )
            outcomes = exit_stack.enter_context(closing(self._run_jobs(problem, pending)))
            for job, result, run_warnings in outcomes:
                results[job] = result
                choose_metric([result], problem.metric)  # report a misspelt metric early
                for warning in sorted(set(run_warnings) - issued_warnings, key=str):
                    warnings.warn(*warning, stacklevel=3)
                issued_warnings.update(run_warnings)
                progress_bar.update()
            runs = {name: [results[job] for job in jobs if job.method == name] for name in methods}
            run_settings = {name: runs[name][0].settings for name in methods}
            differences = describe_implicit_differences(methods, run_settings)
            study = Study(runs, problem.metric, problem.baseline, differences)
            if directory:
                study.save(directory.path, self.formats)
        return study

    def _get_thread_count(self, problem: _Problem) -> int:
        return self.threads or (torch.get_num_threads() if _needs_whole_machine(problem) else 1)

    def _run_jobs(self, problem: _Problem, jobs: Sequence[Job]) -> Generator[Outcome]:
        options = self.run_options
        context = StudyContext(problem.data, problem.methods, self._get_thread_count(problem))
        if _needs_whole_machine(problem):
            yield from run_sequentially(replace(context, run_options=options), jobs)
            return
        context.run_options["progress"] = options["progress"]
        if cluster := jobs and open_cluster(Config.from_options(options), options["client"]):
            with closing(cluster):
                yield from run_on_cluster(context, jobs, cluster)
        else:
            yield from run_in_pool(context, jobs, options.get("processes"))


def _needs_whole_machine(problem: _Problem) -> bool:
    """Return whether parallel runs would compete for time or for a GPU."""
    return any(
        method.has_time_limit or method.options.get("device", "cpu") != "cpu"
        for method in problem.methods.values()
    )


def _parse_problem(
    model: Any, data: Any, methods: Methods, options: Mapping[str, Any], metric: Any, baseline: Any
) -> _Problem:
    parsed_methods = parse_methods(methods, model, options)
    baseline = next(iter(parsed_methods)) if baseline is None else str(baseline)
    if baseline not in parsed_methods:
        raise build_unknown_name_error("baseline", baseline, parsed_methods)
    if not isinstance(metric, str | None):
        raise InputError(f"The metric of one problem must be a name, got {metric!r}.")
    if not isinstance(data, Simulator):
        require_dataset(data)
    return _Problem(data, parsed_methods, metric, baseline)


def _parse_seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, Integral):
        seeds = range(int(seeds))
    seeds = list(seeds) if isinstance(seeds, Iterable) else []
    are_integers = all(isinstance(seed, Integral) for seed in seeds)
    if not (seeds and are_integers and len(set(seeds)) == len(seeds)):
        raise InputError("seeds is a count of at least 1, or a list of different whole numbers.")
    return [settings.validate_run_options({"seed": seed})["seed"] for seed in seeds]
