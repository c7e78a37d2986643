"""Methods by seeds: what runs, what is reused, and what is refused."""

import random
import threading
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from deap import tools
from support import OwnNet, assert_same_run, get_small_options
from torch import nn

import deap_nets as dn
from deap_nets.comparison import scheduling

FAST_OPTIONS = {"generations": 4, "population": 6, "figures": False, "processes": 1}


@pytest.fixture
def started_jobs(monkeypatch):
    """The method and the seed of each job that this process starts or continues."""
    calls, run = [], scheduling.StudyContext.run

    def record_and_run(self, job):
        calls.append((job.method, job.seed))
        return run(self, job)

    monkeypatch.setattr(scheduling.StudyContext, "run", record_and_run)
    return calls


def make_gaussian_mutation(sigma):
    calls = 0

    def mutate(individual):
        nonlocal calls
        calls += 1
        return tools.mutGaussian(individual, 0, sigma, 0.3)

    return mutate


def error_rate(outputs, targets):
    return (outputs.argmax(dim=1) != targets).float().mean()


@dataclass(kw_only=True, eq=False)
class HillClimber(dn.Algorithm):
    size: float = 0.1

    def step(self, progress):
        children = [self.toolbox.clone(self.champion()) for _ in self.individuals]
        self.individuals = self.scored([tools.mutGaussian(c, 0, self.size, 1)[0] for c in children])


def assert_same_study(a, b):
    assert list(a.results) == list(b.results)
    for name in a.results:
        for first, second in zip(a.results[name], b.results[name], strict=True):
            assert_same_run(first, second)


def test_one_call_writes_the_table_and_figures_and_a_second_runs_nothing(
    blobs, tmp_path, started_jobs
):
    methods = {
        "mine": {"mutation": make_gaussian_mutation(0.1)},
        "ga": "ga",
        "es": "es",
        "pso": "pso",
    }
    first = dn.compare("linear", blobs, methods, out=tmp_path, **FAST_OPTIONS | {"figures": True})
    frame = first.to_dataframe()
    assert list(zip(frame.method, frame.seed, strict=True)) == [
        (m, s) for m in methods for s in range(5)
    ]
    assert set(frame.generations) == {4}
    assert (tmp_path / "table.md").read_text() == first.to_markdown() + "\n"
    assert len(list(tmp_path.glob("figures/*.p[nd][gf]"))) == 8
    expected = dn.evolve("linear", blobs, algorithm="es", seed=3, generations=4, population=6)
    assert_same_run(first.results["es"][3], expected)

    assert len(started_jobs) == 20
    assert (
        dn.compare("linear", blobs, methods, out=tmp_path, **FAST_OPTIONS)
        .to_dataframe()
        .equals(frame)
    )
    assert len(started_jobs) == 20


def test_only_new_methods_and_seeds_run(blobs, tmp_path, started_jobs):
    dn.compare(OwnNet(5, 3), blobs, ["ga"], seeds=1, out=tmp_path, **FAST_OPTIONS)
    # As in a script that is started again, the module has other random weights.
    extended = dn.compare(
        OwnNet(5, 3), blobs, ["es", "ga"], seeds=[0, 7], out=tmp_path, **FAST_OPTIONS
    )
    assert started_jobs == [("ga", 0), ("es", 0), ("es", 7), ("ga", 7)]
    assert_same_study(
        extended, dn.compare(OwnNet(5, 3), blobs, ["es", "ga"], seeds=[0, 7], **FAST_OPTIONS)
    )


@pytest.mark.parametrize(
    "own",
    [
        {"mutation": make_gaussian_mutation(0.1), "survival": tools.selBest},
        {"algorithm": HillClimber(size=0.3)},
        {"algorithm": "es", "objectives": [dn.Objective(error_rate)]},
    ],
)
def test_a_stopped_study_continues_to_the_same_result(own, blobs, tmp_path):
    stops = [True]

    def stop_once(state):
        if state.generation == 2 and stops and stops.pop():
            raise KeyboardInterrupt

    call = partial(dn.compare, OwnNet(5, 3), blobs, {"own": own}, seeds=2, **FAST_OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        call(out=tmp_path, callback=stop_once)
    assert dn.load_run(tmp_path / "methods/own/seed-0").metrics["generations"] == 2
    assert_same_study(call(out=tmp_path, callback=stop_once), call())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"generations": 5}, "generations was 4 and is 5"),
        ({"batch_size": 8}, "batch_size was unset and is 8"),
        ({"mutation": make_gaussian_mutation(0.2)}, "in generation 1 was"),
        ({"model": nn.Sequential(nn.Linear(5, 3), nn.Tanh())}, "the model, the data, your code"),
        ({"data": dn.load_data((torch.eye(60, 5), torch.arange(60) % 3))}, "data has changed"),
    ],
)
def test_runs_with_other_options_are_not_reused(change, message, blobs, tmp_path, started_jobs):
    model = nn.Sequential(nn.Linear(5, 3), nn.ReLU())
    given = {
        "model": model,
        "data": blobs,
        "mutation": make_gaussian_mutation(0.1),
        "seeds": 1,
        **FAST_OPTIONS,
    }
    dn.compare(methods={"a": {}}, out=tmp_path, **given)
    with pytest.raises(dn.InputError, match=message):
        dn.compare(methods={"new": {}, "a": {}}, out=tmp_path, **given | change)
    assert started_jobs == [("a", 0)]


def test_starting_weights_count_only_where_a_run_keeps_them(blobs, tmp_path):
    call = partial(
        dn.compare, data=blobs, methods=["ga"], seeds=1, init="model", out=tmp_path, **FAST_OPTIONS
    )
    call(nn.Linear(5, 3))
    with pytest.raises(dn.InputError, match="in generation 0 was"):
        call(nn.Linear(5, 3))


def test_an_operator_that_failed_immediately_can_be_fixed_under_the_same_name(blobs, tmp_path):
    call = partial(dn.compare, "linear", blobs, {"a": {}}, seeds=1, out=tmp_path, **FAST_OPTIONS)
    with pytest.raises(ZeroDivisionError):
        call(mutation=lambda individual: 1 / 0)
    assert call(mutation=make_gaussian_mutation(0.1)).results["a"][0].stopped == "generations"


class DecayingMutation:
    size = 1.0

    def __call__(self, individual):
        self.size *= 0.9
        individual[random.randrange(len(individual))] += self.size
        return (individual,)


@pytest.mark.slow
def test_processes_and_dask_workers_give_the_same_runs(blobs, tmp_path):
    distributed = pytest.importorskip("distributed")
    methods = {
        "adapts": {"mutation": DecayingMutation(), "crossover": lambda a, b: (a, b)},
        "islands": get_small_options("ring", generations=2),
        "front": {"algorithm": "nsga2"},
    }
    call = partial(dn.compare, "mlp", blobs, methods, seeds=2, **FAST_OPTIONS)
    expected = call()
    assert_same_study(expected, call(processes=2, out=tmp_path / "pool"))
    client_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "threads_per_worker": 1,
    }
    with distributed.Client(
        protocol="tcp://", processes=False, n_workers=2, **client_options
    ) as client:
        assert_same_study(expected, call(client=client, out=tmp_path / "dask"))
    assert dn.load_run(tmp_path / "dask/methods/front/seed-1").stopped == "generations"
    assert_same_study(expected, call(out=tmp_path / "dask"))


def test_long_runs_go_to_a_pool_but_never_under_a_time_limit(blobs, monkeypatch):
    sizes, serial = [], scheduling.Pool(1)
    monkeypatch.setattr(scheduling, "Pool", lambda size: sizes.append(size) or serial)
    monkeypatch.setattr(scheduling, "MIN_PARALLEL_SECONDS", 0)
    monkeypatch.setattr(scheduling, "get_free_memory", lambda: 2**50)
    monkeypatch.setattr(scheduling.loky, "cpu_count", lambda: 2)
    timed = dn.compare("linear", blobs, ["ga", "es"], seeds=2, time_limit=0.01)
    assert {run.stopped for runs in timed.results.values() for run in runs} == {"time limit"}
    assert sizes == []
    dn.compare("linear", blobs, ["ga", "es"], seeds=2, generations=2)
    assert sizes == [2]


def test_code_that_cannot_be_pickled_runs_in_this_process(blobs):
    lock = threading.Lock()
    methods = {"a": {"mutation": lambda individual: lock and (individual,)}}
    with pytest.warns(UserWarning, match="made sequentially"):
        study = dn.compare("linear", blobs, methods, seeds=2, processes=2, generations=2)
    assert len(study.to_dataframe()) == 2


def test_each_name_gets_its_own_directory(blobs, tmp_path):
    names = ["../up", "ga", "GA", "con", "(μ/μ, λ)", "x" * 300, "=1+1", 0.5]
    dn.compare(
        "linear", blobs, dict.fromkeys(names, "ga"), seeds=1, out=tmp_path / "a", **FAST_OPTIONS
    )
    directories = {path.parent.name.lower() for path in tmp_path.glob("a/methods/*/seed-0")}
    assert len(directories) == len(names)
    assert "con" not in directories


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"methods": "ga"}, "Give methods as"),
        ({"methods": ["ga", "ga"]}, "a name of its own"),
        ({"methods": {"a": {}, "b": {"populaton": 3}}}, "Method 'b': Unknown option"),
        ({"seed": 1}, "Give seeds"),
        ({"seeds": [1, 1]}, "different whole numbers"),
        ({"seeds": 0}, "at least 1"),
        ({"baseline": "es"}, "Unknown baseline"),
        ({"metric": "acuracy"}, "Unknown metric"),
    ],
)
def test_an_invalid_argument_is_rejected_early(given, message, blobs, started_jobs):
    with pytest.raises(dn.InputError, match=message):
        dn.compare("linear", blobs, **{"methods": ["ga"], **FAST_OPTIONS, **given})
    assert len(started_jobs) == ("metric" in given)


def test_a_directory_with_other_files_is_not_overwritten(blobs, tmp_path):
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(dn.InputError, match="not a study"):
        dn.compare("linear", blobs, ["ga"], out=tmp_path, **FAST_OPTIONS)
    assert (tmp_path / "table.tex").read_text() == "mine"


def test_the_command_prints_the_table_that_it_saves(cli, tmp_path):
    flags = "--algorithms ga es --seeds 2 --evaluations 30 --population 6 --no-figures --out a"
    status, printed, _ = cli("compare", *flags.split())
    assert (status, printed) == (0, (tmp_path / "a/table.txt").read_text() + "Saved in a\n")
    assert cli("compare")[0] == 1


@pytest.mark.parametrize("name", ["ga", "es", "steady-state", "ring", "memetic", "adam"])
def test_a_budget_of_evaluations_ends_a_run_and_resumes_exactly(name, blobs, tmp_path):
    budget = 5 if name == "adam" else 200
    options = get_small_options(name, generations=None, evaluations=budget, log_every=1)
    uninterrupted = dn.evolve("linear", blobs, **options)
    *_, before, last = uninterrupted.logbook.select("evaluations")
    assert before < budget <= last
    assert uninterrupted.stopped == "evaluations"
    dn.evolve("linear", blobs, out=tmp_path, callback=lambda s: s.generation == 2, **options)
    assert_same_run(dn.resume(tmp_path, data=blobs), uninterrupted)


def test_a_schedule_spans_a_budget_of_evaluations(blobs):
    seen = []

    class RecordingHillClimber(HillClimber):
        def step(self, progress):
            seen.append((progress.spent, progress.horizon))
            super().step(progress)

    dn.evolve("linear", blobs, algorithm=RecordingHillClimber(population=10), evaluations=40)
    assert seen == [(0.25, 4), (0.5, 4), (0.75, 4)]
