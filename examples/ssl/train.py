"""Pretrain an encoder with or without whitening, and probe it along the way. See docs/experiments.md."""

import sys
from collections.abc import Sequence

from ssl_experiment.settings import Settings

from experiment_kit.errors import exit_code
from experiment_kit.settings import prepare


def main(argv: Sequence[str] | None = None) -> int:
    settings, options, catalogue = prepare(Settings, argv)
    from ssl_experiment.training import Pretraining  # late: a mistake need not wait for torch

    return Pretraining.start_or_resume(settings, options, catalogue)


if __name__ == "__main__":
    sys.exit(exit_code(main))
