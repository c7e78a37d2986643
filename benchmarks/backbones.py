"""Backbone against method on CIFAR-10: test accuracy and time. Can be stopped and continued."""

import argparse
from collections.abc import Iterator
from typing import Any

from common import RESULTS, format_percent, print_table

import deap_nets as dn
from deap_nets.presets import PRESETS, TUNED_MEMETIC

BACKBONES: dict[str, dict[str, Any]] = {
    "cnn": {
        name: PRESETS["cifar-ga"][name] for name in ("backbone", "augmentation", "pretrain_epochs")
    },
    "autoencoder": {"backbone": "autoencoder", "pretrain_epochs": 4},
    "resnet18": {"backbone": "timm/resnet18.a1_in1k", "input_size": 96},
    "dinov2-small": {name: PRESETS["cifar-transfer"][name] for name in ("backbone", "input_size")},
}
ADAM = {"algorithm": "adam", "objectives": "accuracy", "batch_size": 256, "generations": 50}
METHODS = {"ga": {"time_limit": 60}, "memetic": TUNED_MEMETIC}
METHODS |= {f"adam {lr}": ADAM | {"lr": lr} for lr in (0.0003, 0.001, 0.003)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="the name, or the path of an .npz")
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    arguments = parser.parse_args()
    data = dn.load_data(arguments.data)

    def iter_rows() -> Iterator[list[Any]]:
        for name in arguments.backbones:
            directory = RESULTS / f"backbones/{name}"
            study = dn.compare("linear", data, METHODS, seeds=1, out=directory, **BACKBONES[name])
            ga, memetic, *adams = (runs[0].metrics for runs in study.results.values())
            methods = [ga, memetic, max(adams, key=lambda adam: adam["validation_accuracy"])]
            cells = [
                f"{format_percent([m['test_accuracy']])} in {m['seconds']:.0f} s" for m in methods
            ]
            yield [name, ga["pretrain_seconds"], ga["feature_seconds"], *cells]

    print_table(
        ["backbone", "pre-training, s", "features, s", "ga %", "memetic %", "adam %"], iter_rows()
    )


if __name__ == "__main__":
    main()
