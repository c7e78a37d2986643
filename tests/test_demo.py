"""`make demo` trains with the paper's three algorithms."""

from deap_nets import demo


def test_demo_prints_each_methods_accuracy_and_saves_figures(tmp_path, capsys):
    demo.main(["--out", str(tmp_path)])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith("%")]
    test_accuracies = {row[0]: float(row[-1].removesuffix("%")) for row in rows}
    assert list(test_accuracies) == ["GA", "Memetic", "NSGA-II"]
    assert min(test_accuracies.values()) > 90
    assert len(list(tmp_path.glob("*.png"))) == 3
