"""Train an image classifier with BatchNorm or with whitening in its place. See docs/experiments.md."""

import sys
from collections.abc import Sequence

from classification_experiment.settings import Settings

from experiment_kit.errors import exit_code
from experiment_kit.settings import prepare


def main(argv: Sequence[str] | None = None) -> int:
    settings, options, catalogue = prepare(Settings, argv)
    from classification_experiment.training import Classification  # late: a mistake need not wait for torch

    return Classification.start_or_resume(settings, options, catalogue)


if __name__ == "__main__":
    sys.exit(exit_code(main))
