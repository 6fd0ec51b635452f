"""Turn the records of train.py into tables and figures. See docs/experiments.md."""

import sys
from collections.abc import Sequence

import few_shot_experiment  # noqa: F401  (it puts experiment_kit on the path)

from experiment_kit.errors import exit_code
from experiment_kit.settings import parse_report


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_report(argv)
    from few_shot_experiment.results import Report

    print(Report().write(*arguments))
    return 0


if __name__ == "__main__":
    sys.exit(exit_code(main))
