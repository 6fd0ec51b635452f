"""Data sets as batches of uint8 images on the device, whether they live there or stream from disk."""

import hashlib
import os
import random
import statistics
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from . import folders
from .errors import UserError, note
from .progress import progress_bar
from .settings import Options, Settings

DOWNLOADS = ("cifar10", "stl10")
MAX_DEFAULT_SIZE = 224

Source = Path | np.ndarray  # a file, or uint8 pixels (height, width, 3)
Item = TypeVar("Item")


class Images(ABC):
    """Square images with labels, -1 where there is none."""

    def __init__(self, labels: Sequence[int], device: torch.device) -> None:
        self.labels = torch.tensor(labels, device=device)

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def batches(self, indices: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each tensor of indices, its uint8 images (n, 3, size, size) and labels, on the device."""


class ResidentImages(Images):
    def __init__(self, pixels: Tensor, labels: Sequence[int]) -> None:
        super().__init__(labels, pixels.device)
        self.pixels = pixels

    def batches(self, indices: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        # One transfer for all batches, since each would make the host wait for the device.
        on_device = torch.cat(list(indices)).to(self.labels.device)
        for batch in on_device.split([len(batch) for batch in indices]):
            yield self.pixels[batch], self.labels[batch]


class StreamedImages(Images):
    def __init__(self, decoder: "Decoder", labels: Sequence[int], device: torch.device, workers: int) -> None:
        super().__init__(labels, device)
        self.decoder, self.workers = decoder, workers

    def batches(self, indices: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.labels.device
        loader = self.decoder.each([batch.tolist() for batch in indices], self.workers, device.type == "cuda")
        labels = self.labels[torch.cat(list(indices))].split([len(batch) for batch in indices])
        for pixels, batch_labels in zip(loader, labels, strict=True):
            yield pixels.to(device, non_blocking=True), batch_labels


@dataclass
class Decoder(Dataset[Tensor | UserError]):
    sources: Sequence[Source]
    size: int

    def decode(self, indices: Sequence[int]) -> Tensor:
        pixels = np.stack([self._pixels(self.sources[index]) for index in indices])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()

    def each(self, batches: Sequence[Sequence[int]], workers: int, pinned: bool = False) -> Iterator[Tensor]:
        """In processes, since threads would wait for one another's Python on small images."""
        loader = DataLoader(
            self,
            sampler=batches,
            batch_size=None,
            num_workers=workers,
            pin_memory=pinned,
            generator=torch.Generator(),  # or starting the loader would draw from the global one
        )
        for pixels in loader:
            if isinstance(pixels, UserError):
                raise pixels
            yield pixels

    def __getitem__(self, indices: Sequence[int]) -> Tensor | UserError:
        try:
            return self.decode(indices)
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def _pixels(self, source: Source) -> np.ndarray:
        if isinstance(source, Path):
            return folders.decode(source, self.size)
        return source if len(source) == self.size else folders.fit(Image.fromarray(source), self.size)


@dataclass
class Catalogue:
    """A data set before it is decoded."""

    name: str
    classes: int  # below 2, there is nothing to probe
    train: list[tuple[Source, int]]
    test: list[tuple[Source, int]]
    unlabelled: list[Source]
    image_size: int = 0

    def describe(self) -> dict[str, Any]:
        """For the record. It has no paths, so the data can move and the record can be published."""
        digest = hashlib.sha256()
        for source, label in (*self.train, *self.test, *((source, -1) for source in self.unlabelled)):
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
        }


@dataclass
class Data:
    train: Images  # the labelled images come first
    labelled: int
    test: Images
    classes: int


def find_data(settings: Settings, options: Options) -> Catalogue:
    if options.data in DOWNLOADS and not Path(options.data).is_dir():
        catalogue = _download(options.data, options.download_dir)
    else:
        catalogue = _from_folder(Path(options.data).expanduser())
    catalogue.name = options.data_name or catalogue.name
    catalogue.train = _sample(catalogue.train, settings.limit)
    catalogue.test = _sample(catalogue.test, settings.limit)
    catalogue.unlabelled = _sample(catalogue.unlabelled, settings.limit)
    catalogue.image_size = settings.image_size or _usual_size(catalogue)
    if settings.method == "supervised":
        catalogue.unlabelled = []
        if catalogue.classes < 2:
            raise UserError(f"--method supervised needs at least two class folders in {options.data}")
    return catalogue


def load_data(catalogue: Catalogue, options: Options, device: torch.device, *, check: bool = True) -> Data:
    """With `check`, images that will stream are read once now, so a corrupt one cannot end a long run."""
    size = catalogue.image_size
    train = [*catalogue.train, *((source, -1) for source in catalogue.unlabelled)]
    gib = (len(train) + len(catalogue.test)) * 3 * size**2 / 2**30
    streamed = gib > options.max_resident
    if streamed:
        note(f"the decoded images ({gib:.3g} GiB) exceed --max-resident, so they are streamed")

    def load(split: Sequence[tuple[Source, int]]) -> Images:
        decoder, labels = Decoder([source for source, _ in split], size), [label for _, label in split]
        if streamed:
            if check:
                deque(_decode_all(decoder, options), maxlen=0)
            return StreamedImages(decoder, labels, device, options.workers)
        pixels = torch.empty(len(split), 3, size, size, dtype=torch.uint8, device=device)
        for indices, decoded in _decode_all(decoder, options):
            pixels[indices.start : indices.stop] = decoded
        return ResidentImages(pixels, labels)

    return Data(load(train), len(catalogue.train), load(catalogue.test), catalogue.classes)


def _decode_all(decoder: Decoder, options: Options) -> Iterator[tuple[range, Tensor]]:
    count = len(decoder.sources)
    chunks = [range(start, min(start + 64, count)) for start in range(0, count, 64)]
    workers = min(options.workers, len(chunks) // 4, os.cpu_count() or 1)  # each takes a while to start
    with progress_bar(
        options.progress, total=count, desc="reading", unit="image", delay=1, leave=False
    ) as bar:
        for chunk, pixels in zip(chunks, decoder.each(chunks, workers), strict=True):
            bar.update(len(chunk))
            yield chunk, pixels


def _from_folder(root: Path) -> Catalogue:
    listing = folders.list_folder(root)
    index = {name: i for i, name in enumerate(sorted({name for _, name in listing.train}))}
    return Catalogue(
        "tiny-imagenet" if listing.is_tiny_imagenet else root.resolve().name,
        len(index),
        [(path, index[name]) for path, name in listing.train],
        [(path, index[name]) for path, name in listing.test],
        list(listing.unlabelled),
    )


def _download(name: str, folder: Path) -> Catalogue:
    def split(which: str) -> list[tuple[Source, int]]:
        if name == "cifar10":
            cifar = torchvision.datasets.CIFAR10(folder, train=which == "train", download=True)
            return list(zip(cifar.data, cifar.targets, strict=True))
        stl = torchvision.datasets.STL10(folder, split=which, download=True)
        return list(zip(stl.data.transpose(0, 2, 3, 1), stl.labels.tolist(), strict=True))

    try:
        unlabelled = [source for source, _ in split("unlabeled")] if name == "stl10" else []
        return Catalogue(name, 10, split("train"), split("test"), unlabelled)
    except Exception as error:  # from the network, the checksum, the archive or the disk
        raise UserError(
            f"could not download {name} to {folder} ({error}): try again, or give --data an image folder"
        ) from None


def _sample(items: list[Item], limit: int | None) -> list[Item]:
    """At most `limit` items, spread over the classes, and the same for every run."""
    return items if limit is None or len(items) <= limit else random.Random(0).sample(items, limit)


def _usual_size(catalogue: Catalogue) -> int:
    sources = [source for source, _ in _sample(catalogue.train, 101)]
    sides = [folders.short_side(source) if isinstance(source, Path) else len(source) for source in sources]
    return max(16, min(statistics.median_low(sides), MAX_DEFAULT_SIZE))
