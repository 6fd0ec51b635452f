"""Run train.py over a grid of settings and seeds, several at a time. See docs/experiments.md."""

import sys
from collections.abc import Sequence

from few_shot_experiment.settings import Settings

from experiment_kit.errors import exit_code
from experiment_kit.sweep import sweep


def main(argv: Sequence[str] | None = None) -> int:
    return sweep(Settings, argv, example="--data cifar-fs --norm batchnorm swbn")


if __name__ == "__main__":
    sys.exit(exit_code(main))
