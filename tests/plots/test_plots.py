import random
from dataclasses import replace

import numpy as np
import pytest
from deap import algorithms, tools
from matplotlib import pyplot
from PIL import Image
from sklearn.metrics import roc_auc_score
from support import get_small_options
from torch import nn

import deap_nets as dn
from deap_nets import plots

NAMES = ["$5 or $6", "_hidden", r"$\nonsense{$"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def data(digits):
    x, y = (part[digits.train.y < 3] for part in digits.train)
    return dn.load_data((x.view(-1, 8, 8), np.array(NAMES)[y]))


@pytest.fixture(scope="module")
def result(data, tmp_path_factory):
    return dn.evolve(
        "linear", data, out=tmp_path_factory.mktemp("run"), **get_small_options("nsga2")
    )


@pytest.mark.parametrize(
    "name", ["curves", "diversity", "hypervolume", "front", "roc", "confusion", "architecture"]
)
def test_a_panel_draws_a_run_directory_on_given_axes_with_labels(name, result):
    _, ax = pyplot.subplots()
    assert getattr(plots, name)(result.folder, ax=ax) is ax
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    assert ax.has_data()
    ax.figure.canvas.draw()


def test_figures_show_the_runs_numbers_and_names(result, data):
    assert plots.curves(result).lines[1].get_ydata().tolist() == result.logbook.select(
        "validation_accuracy"
    )
    area = roc_auc_score(data.test.y == 0, result.predict_proba(data.test.x)[:, 0])
    entries = [text.get_text() for text in plots.roc(result).get_legend().get_texts()]
    assert entries[0] == f"$5 or $6 (AUC {area:.3f})"
    assert entries[2].startswith("_hidden")
    assert sum(int(text.get_text()) for text in plots.confusion(result).texts) == len(data.test.y)
    first = plots.weights(result).axes[0]
    np.testing.assert_array_equal(
        first.images[0].get_array().ravel(), result.model[1].weight[0].detach()
    )


def test_seeds_form_one_band_and_other_settings_another(data):
    runs = [dn.evolve("linear", data, **get_small_options("ga", seed=seed)) for seed in (0, 1)]
    ax = plots.compare(
        [*runs, dn.evolve("linear", data, **get_small_options("ga", population=4))], x="seconds"
    )
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "ga, population=8 (n = 2)",
        "ga, population=4 (n = 1)",
    ]
    assert len(ax.collections) == 1


def test_saving_opens_no_window_and_animates(result, tmp_path):
    paths = plots.save_figures(result, tmp_path, animation=True)
    assert {"front", "hypervolume", "weights", "roc"} < {path.stem for path in paths}
    assert Image.open(tmp_path / "weights.gif").n_frames == 11
    assert Image.open(tmp_path / "roc.png").info["dpi"] == pytest.approx((300, 300), abs=0.1)
    assert not pyplot.get_fignums()


def test_operator_densities_narrow_with_eta():
    for operator in ("sbx", "polynomial"):
        peaks = [line.get_ydata().max() for line in plots.operator_spread(operator).lines]
        assert peaks == sorted(peaks)


def test_a_figure_that_does_not_fit_says_why(blobs):
    result = dn.evolve("linear", blobs, generations=1)
    for draw, message in (
        (plots.front, "no front"),
        (plots.weights, "shape="),
        (plots.hypervolume, "column"),
    ):
        with pytest.raises(dn.InputError, match=message):
            draw(result)


def test_architecture_of_a_black_box_run_is_a_clear_error():
    box = dn.BlackBox(lambda model: model.weight.sum())
    with pytest.raises(dn.InputError, match="needs a run on a data set"):
        plots.architecture(dn.evolve(nn.Linear(2, 1), box, generations=1))


def test_a_comparison_shows_the_tables_statistics_and_is_readable_in_greyscale(blobs):
    study = dn.compare("linear", blobs, ["ga", "es", "pso"], generations=2, population=4)
    ax = plots.compare(study.results)
    assert get_legend_labels(ax) == ["ga", "es", "pso"]
    assert "median of 5 seeds" in ax.get_legend().get_title().get_text()
    assert ax.yaxis.get_major_formatter()(0.925) == "92.5%"
    assert len({line.get_linestyle() for line in ax.lines}) == 3
    assert len({line.get_marker() for line in ax.lines}) == 3
    last_values = [run.logbook[-1]["validation_accuracy"] for run in study.results["ga"]]
    band = {y for x, y in ax.collections[0].get_paths()[0].vertices if x == 2}
    assert band == set(np.quantile(last_values, [0.25, 0.75]))


def test_a_result_in_a_notebook(result):
    assert f"{result.metrics['test_accuracy']:.2%}" in result._repr_html_()
    assert result.to_dataframe()["generation"].tolist() == list(range(11))


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def run_stock_algorithm(data, stats, seed=0):
    random.seed(seed)
    toolbox = dn.make_toolbox(nn.Linear(5, 3), data)
    return algorithms.eaSimple(toolbox.population(n=6), toolbox, 0.5, 0.5, 4, stats, verbose=False)[
        1
    ]


def make_statistics(key, **functions):
    stats = tools.Statistics(key)
    for name, function in functions.items():
        stats.register(name, function)
    return stats


def test_stock_logbooks_are_drawn_and_compared(blobs, tmp_path):
    stats = make_statistics(lambda each: each.fitness.values, min=np.min, avg=np.mean)
    logbooks = [run_stock_algorithm(blobs, stats, seed) for seed in range(3)]
    ax = plots.curves(logbooks[0], x="evaluations")
    assert get_legend_labels(ax) == ["min", "avg"]
    assert ax.lines[0].get_xdata().tolist() == np.cumsum(logbooks[0].select("nevals")).tolist()
    assert ax.lines[0].get_ydata().tolist() == logbooks[0].select("min")
    ax = plots.compare({"all": logbooks, "one": logbooks[0]})
    assert get_legend_labels(ax) == ["all (n = 3)", "one (n = 1)"]
    means = [each.select("avg") for each in logbooks]
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), np.median(means, axis=0))
    assert len(plots.compare(logbooks, "min").lines) == 3
    assert len(plots.save_comparison(logbooks, tmp_path, format="svg")) == 2
    with pytest.raises(dn.InputError, match="seconds"):
        plots.curves(logbooks[0], x="seconds")


def test_chapters_and_tuples_of_a_stock_logbook(blobs):
    stats = tools.MultiStatistics(
        size=make_statistics(len, max=max, note=lambda _: "text"),
        fitness=make_statistics(lambda each: (each.fitness.values[0], 7), max=max),
    )
    logbook = run_stock_algorithm(blobs, stats)
    assert get_legend_labels(plots.curves(logbook)) == [
        "size max",
        "fitness max[0]",
        "fitness max[1]",
    ]
    assert get_legend_labels(plots.curves(logbook, "fitness")) == [
        "fitness max[0]",
        "fitness max[1]",
    ]
    assert plots.curves(logbook, "max[1]").lines[0].get_ydata().tolist() == [7] * 5
    expected = [first for first, _ in logbook.chapters["fitness"].select("max")]
    assert plots.compare([logbook]).lines[0].get_ydata().tolist() == expected


@pytest.mark.parametrize("x", ["generation", "evaluations"])
def test_the_returned_generation_is_marked(x, result):
    ax = plots.curves(replace(result, metrics={"best_generation": 4}), x=x)
    assert ax.lines[-1].get_xdata()[0] == result.logbook[4][x]
    assert get_legend_labels(ax)[-1] == "returned model (generation 4)"


@pytest.mark.parametrize(("format", "mark"), [("pdf", b"/CIDFontType2"), ("svg", b"<svg")])
def test_the_command_saves_vector_figures(format, mark, result, cli, tmp_path):
    assert cli("plot", result.folder, result.folder, "--format", format)[0] == 0
    assert mark in (tmp_path / f"comparison/by-seconds.{format}").read_bytes()


def test_no_label_is_clipped(result):
    panels = [plots.diversity(result), plots.compare({"a long label " * 12: [result, result]})]
    for ax in panels:
        ax.figure.draw_without_rendering()
        for part in (ax.xaxis.label, ax.yaxis.label, ax.get_legend()):
            assert ax.figure.bbox.count_contains(part.get_window_extent().corners()) == 4


def test_predictions_against_actual_values_for_each_target(result, tmp_path):
    actual = np.array([[1.0, 10], [2, 20], [3, 30]])
    run = replace(result, arrays={"targets": actual, "predictions": actual + np.array([0, 5])})
    ax = plots.predictions(run, 1)
    assert ax.collections[0].get_offsets().tolist() == [[10, 15], [20, 25], [30, 35]]
    assert get_legend_labels(ax)[0] == "3 rows, R² 0.625"
    saved = {path.name for path in plots.save_figures(run, tmp_path, format="svg")}
    assert {"predictions-0.svg", "predictions-1.svg"} < saved
    with pytest.raises(dn.InputError, match="regression"):
        plots.predictions(result)


@pytest.mark.parametrize(
    "names", [["return"], ["train_score"], ["train_return", "validation_return"]]
)
def test_a_run_without_a_data_set(names, result, tmp_path):
    logbook = tools.Logbook()
    for generation in range(3):
        logbook.record(generation=generation, **dict.fromkeys(names, generation**2))
    arrays = {"weights": result.arrays["weights"]}
    run = replace(result, logbook=logbook, transform=None, target=None, front=[], arrays=arrays)
    (path,) = plots.save_figures(run, tmp_path, format="svg")
    assert path.stem in ("curves-return", "curves-score")
    assert plots.compare([run]).lines[0].get_ydata().tolist() == [0, 1, 4]


def test_only_an_output_layers_weights_are_named_as_classes(result, data, tmp_path):
    assert plots.weights(result).axes[0].get_title() == NAMES[0]
    hidden = dn.evolve("mlp", data, hidden=[3], parameters=["1"], generations=1)
    assert plots.weights(hidden).axes[0].get_title() == "unit 0"
    output = dn.evolve("mlp", data, hidden=[64], parameters=["3"], generations=1)
    assert "weights" not in {
        path.stem for path in plots.save_figures(output, tmp_path, format="svg")
    }


def test_one_large_weight_does_not_set_the_color_scale(digits):
    result = dn.evolve("linear", digits, generations=2)
    result.arrays["weights"] = np.ones((10, 64))
    result.arrays["weights"][0, 0] = 100
    assert plots.weights(result).axes[0].images[0].get_clim() == (-1, 1)
