"""A data set before it is decoded: its files or arrays, their labels, and how to read them."""

import hashlib
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from . import folders
from .decoding import Levels, short_side
from .errors import UserError, note, printable
from .settings import Options

DOWNLOADS = ("cifar10", "stl10")
MAX_DEFAULT_SIZE = 224
_NAMES_SHOWN = 25
_MEASURED_IMAGES = 1000
_DOWNLOADED_CLASSES = {
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck",
    "stl10": "airplane bird car cat deer dog horse monkey ship truck",
}

Source = Path | np.ndarray  # a file, or uint8 pixels (height, width, 3)
Split = list[tuple[Source, int]]
Item = TypeVar("Item")


@dataclass
class Catalogue:
    name: str
    classes: int  # to train on; below 2, there is nothing to classify
    train: Split
    test: Split
    unlabelled: list[Source]
    image_size: int = 0
    val: Split = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)  # by label; the training classes come first
    origins: dict[str, str] = field(default_factory=dict)
    levels: Levels = field(default_factory=Levels)

    def describe(self) -> dict[str, Any]:
        """For the record. It has no paths, so the data can move and the record can be published."""
        digest = hashlib.sha256()
        for source, label in self._everything():
            mark = (source.name, source.stat().st_size) if isinstance(source, Path) else source[0, 0].tolist()
            digest.update(ascii((mark, label)).encode())
        return {
            "name": self.name,
            "image_size": self.image_size,
            "classes": self.classes,
            "train": len(self.train),
            "unlabelled": len(self.unlabelled),
            "test": len(self.test),
            "fingerprint": digest.hexdigest()[:16],
        } | ({"pixel_range": self.levels.non_default} if self.levels.non_default else {})

    def print_summary(self) -> None:
        """Show what was understood, before any time is spent on it."""
        shown: list[str] = []
        for role, split in (("train", self.train), ("val", self.val), ("test", self.test)):
            if split:
                names = [self.class_names[label] for label in sorted({label for _, label in split})]
                listed = ", ".join(names[:_NAMES_SHOWN] + ["…"] * (len(names) > _NAMES_SHOWN))
                classes = f"{len(names)} class(es): {'the same' if names == shown else listed}"
                origin = f" ({self.origins[role]})" if role in self.origins else ""
                note(f"{role}{origin}: {len(split):,} images in {classes if any(names) else 'no classes'}")
                shown = names
        if self.unlabelled:
            note(f"unlabelled: {len(self.unlabelled):,} images")
        for kind, (low, high) in self.levels.ranges.items():
            note(f"{kind} pixels are read with black at {low:g} and white at {high:g}")

    @property
    def chance(self) -> float:
        """The test accuracy, in percent, of always naming the commonest class."""
        return 100 * max(Counter(label for _, label in self.test).values()) / len(self.test)

    def _everything(self) -> Split:
        return [*self.train, *self.test, *self.val, *((source, -1) for source in self.unlabelled)]


def find_images(
    options: Options, image_size: int | None, limit: int | None, largest: int = MAX_DEFAULT_SIZE
) -> Catalogue:
    """The data of `--data`, with at most `limit` images in each split."""
    if options.data in DOWNLOADS and not Path(options.data).is_dir():
        catalogue = _download(options.data, options.download_dir)
    else:
        root = Path(options.data).expanduser()
        catalogue = _from_listing(root, folders.list_folder(root))
    catalogue.train = _sample(catalogue.train, limit)
    catalogue.test = _sample(catalogue.test, limit)
    catalogue.unlabelled = _sample(catalogue.unlabelled, limit)
    return _completed(catalogue, options, image_size, largest)


def find_few_shot_images(
    options: Options, image_size: int | None, per_class: int | None, ways: int, largest: int
) -> Catalogue:
    """The data of `--data`, split by class, with at most `per_class` images in each."""
    root = Path(options.data).expanduser()
    if options.data in DOWNLOADS and not root.is_dir():
        raise UserError(f"{root} is not split by class: give --data an image folder, such as CIFAR-FS")
    catalogue = _from_listing(root, folders.list_few_shot_folder(root, ways))
    for split in (catalogue.train, catalogue.val, catalogue.test):
        classes: dict[int, Split] = {}
        for image in split:
            classes.setdefault(image[1], []).append(image)
        split[:] = [image for members in classes.values() for image in _sample(members, per_class)]
    return _completed(catalogue, options, image_size, largest)


def _from_listing(root: Path, listing: folders.Listing) -> Catalogue:
    splits = listing.train, listing.val, listing.test
    names = [sorted({name for _, name in split}) for split in splits]
    labels = {name: label for label, name in enumerate(dict.fromkeys(n for split in names for n in split))}
    train, val, test = ([(path, labels[name]) for path, name in split] for split in splits)
    return Catalogue(
        "tiny-imagenet" if listing.is_tiny_imagenet else root.resolve().name,
        len(names[0]),
        list(train),
        list(test),
        list(listing.unlabelled),
        val=list(val),
        class_names=list(map(printable, labels)),
        origins=listing.origins,
    )


def _download(name: str, folder: Path) -> Catalogue:
    from torchvision import datasets

    def split(which: str) -> Split:
        if name == "cifar10":
            cifar = datasets.CIFAR10(folder, train=which == "train", download=True)
            return list(zip(cifar.data, cifar.targets, strict=True))
        stl = datasets.STL10(folder, split=which, download=True)
        return list(zip(stl.data.transpose(0, 2, 3, 1), stl.labels.tolist(), strict=True))

    try:
        unlabelled = [source for source, _ in split("unlabeled")] if name == "stl10" else []
        names = _DOWNLOADED_CLASSES[name].split()
        return Catalogue(name, len(names), split("train"), split("test"), unlabelled, class_names=names)
    except Exception as error:  # from the network, the checksum, the archive or the disk
        raise UserError(
            f"could not download {name} to {folder} ({error}): try again, or give --data an image folder"
        ) from None


def _completed(catalogue: Catalogue, options: Options, image_size: int | None, largest: int) -> Catalogue:
    catalogue.name = options.data_name or catalogue.name
    catalogue.image_size = image_size or max(16, min(_usual_size(catalogue.train), largest))
    catalogue.levels = find_levels([source for source, _ in catalogue._everything()], options.pixel_range)
    return catalogue


def find_levels(sources: Sequence[Source], pixel_range: tuple[float, float] | None) -> Levels:
    if pixel_range:
        return Levels.given(*pixel_range)
    return Levels.measured(s for s in _sample(list(sources), _MEASURED_IMAGES) if isinstance(s, Path))


def _sample(items: list[Item], limit: int | None) -> list[Item]:
    """At most `limit` items, spread over the classes, and the same for every run."""
    return items if limit is None or len(items) <= limit else random.Random(0).sample(items, limit)


def _usual_size(images: Split) -> int:
    sides = []
    for source, _ in _sample(images, 101):
        with suppress(UserError):  # a corrupt file is reported later, with all the others
            sides.append(short_side(source) if isinstance(source, Path) else len(source))
    return statistics.median_low(sides or [0])
