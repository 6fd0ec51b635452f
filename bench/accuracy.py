"""How well the layers whiten, and how exactly. Each study gives one table of the manual."""

import argparse
import signal
import sys
from collections.abc import Sequence

from harness import alpha, cli, evaluation, internals, iterations

# A study is a module with a docstring, `add_arguments(parser)`, and `measure(args)`, which yields its rows.
STUDIES = {"iterations": iterations, "alpha": alpha, "evaluation": evaluation}


def parser() -> argparse.ArgumentParser:
    result = cli.plain_parser(__doc__)
    subcommands = result.add_subparsers(dest="study", required=True)
    for name, study in STUDIES.items():
        options = subcommands.add_parser(name, help=study.__doc__, description=study.__doc__)
        cli.add_common_options(options)
        study.add_arguments(options)
    return result


def main(argv: Sequence[str]) -> None:
    # With no study named, the options are those of `iterations`.
    named = argv and argv[0] in (*STUDIES, "-h", "--help")
    args = parser().parse_args(argv if named else ["iterations", *argv])
    run = cli.Run("accuracy", argv, args, internals.describe(args.device))
    rows = []
    try:
        for row in STUDIES[args.study].measure(args):
            run.progress(*row.labels.values())
            rows.append(row)
    except ValueError as error:
        sys.exit(f"error: {error}")
    finally:  # An interrupted study keeps what it has.
        if rows:
            run.add(rows)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # by which a scheduler interrupts a job
    main(sys.argv[1:])
