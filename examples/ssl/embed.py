"""Write the features that a trained encoder gives each image in a folder. See docs/experiments.md."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import ssl_experiment  # noqa: F401  (it puts experiment_kit on the path)

from experiment_kit.atomic import atomic_write
from experiment_kit.errors import UserError, exit_code, note
from experiment_kit.layout import images
from experiment_kit.settings import Parser, interval, number


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="embed.py", description="Write an encoder's features for each image in a folder.")
    add = parser.add_argument
    add("encoder", type=Path, help="the encoder.pt of a finished run")
    add("--data", type=Path, required=True, metavar="DIR", help="a folder with images at any depth")
    add("--out", type=Path, required=True, metavar="FILE.npz", help="for the arrays features and paths")
    add("--statistics", choices=("running", "recalibrated"), default="running", help="(default: running)")
    add("--image-size", type=number(int, 16), metavar="PX", help="for a format 1 file with no record.json")
    add("--pixel-range", type=interval, metavar="LOW:HIGH", help="as in train.py (default: the run's)")
    add("--workers", type=number(int, 0), default=4, metavar="N", help="processes that decode (default: 4)")
    arguments = parser.parse_args(argv)

    if arguments.out.suffix != ".npz":
        raise UserError(f"--out must end in .npz, got {arguments.out}")
    folder = arguments.data.expanduser()
    skipped: list[Path] = []
    if not folder.is_dir() or not (paths := list(images(folder, skipped))):
        raise UserError(f"{folder} is not a folder with images")
    if skipped:
        note(f"skipped {len(skipped)} file(s) of an unknown type, such as {skipped[0]}")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    import torch
    from ssl_experiment.trained import load_encoder

    encoder = load_encoder(
        arguments.encoder, statistics=arguments.statistics, image_size=arguments.image_size
    )
    encoder.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    features = encoder.on_files(
        paths, pixel_range=arguments.pixel_range, workers=arguments.workers, progress=True
    )
    with atomic_write(arguments.out) as file:
        np.savez(
            file, features=features.numpy(), paths=[path.relative_to(folder).as_posix() for path in paths]
        )
    print(f"{len(paths):,} images × {features.shape[1]} features: {arguments.out}")
    return 0


if __name__ == "__main__":
    sys.exit(exit_code(main))
