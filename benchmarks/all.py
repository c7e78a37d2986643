"""Measure every figure in the manual, one script at a time.

The same command continues a stopped run. Each script's tables are saved in the subdirectory
`tables` of the results directory. Name some measurements to run only those. Delete the results
directory to measure again.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from common import RESULTS

COMMANDS = {
    "defaults": "defaults.py --methods default",
    "hidden": "hidden.py --cases linear linear-fashion mlp",
    "sequences": "sequences.py --cases embedding lstm transformer-1 --adam embedding",
    "batched": "batched.py",
    "self-play": "self_play.py --algorithms default",
    "speed": "speed.py --peers EvoTorch EvoX pymoo",
    "sweep": "sweep.py --only shapes",
    "language-models": "language_models.py",
    "memory": "large.py 'SmolLM2 in float32' 'black box of 8' 'black box of 64'",
    "control": "control.py returns --envs CartPole-v1 Swimmer-v5 --seeds 0",
    "hopper": "control.py returns --envs Hopper-v5 --seeds 0 --seconds 100",
    "emitters": "quality_diversity.py emitters",
    "lander": "quality_diversity.py lander",
    "blog-mnist": "blog_variants.py --variants post sigmoids longer --data mnist",
    "blog-fashion-mnist": "blog_variants.py --variants sigmoids --data fashion-mnist",
    "blog-repository": "blog_variants.py --variants repository --split random",
    "paper": "paper.py --seeds 1",
}


def run_script(name: str) -> str:
    """Return a measurement's tables, and run its script unless they are saved."""
    path = RESULTS / "tables" / f"{name}.md"
    if not path.exists():
        script, *arguments = shlex.split(COMMANDS[name])
        command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
        tables = subprocess.check_output(command, encoding="utf-8")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(tables, encoding="utf-8")
    return path.read_text(encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    for name in parser.parse_args().names:
        print(f"\n## {COMMANDS[name]}", flush=True)
        print(run_script(name), end="", flush=True)


if __name__ == "__main__":
    main()
