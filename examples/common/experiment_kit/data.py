"""Data sets as batches of uint8 images on the device, whether they live there or stream from disk."""

import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from . import decoding
from .catalogue import Catalogue, Source, Split
from .errors import UserError, note
from .invocation import STOP_SIGNALS
from .progress import progress_bar
from .settings import Options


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
class Decoder(Dataset[Tensor | list[str]]):
    sources: Sequence[Source]
    size: int
    levels: decoding.Levels = field(default_factory=decoding.Levels)

    def decode(self, indices: Sequence[int]) -> Tensor:
        return _or_raise(self[indices])

    def each(self, batches: Sequence[Sequence[int]], workers: int, pinned: bool = False) -> Iterator[Tensor]:
        return map(_or_raise, self.attempts(batches, workers, pinned))

    def attempts(
        self, batches: Sequence[Sequence[int]], workers: int, pinned: bool = False
    ) -> Iterator[Tensor | list[str]]:
        """In processes, since threads would wait for one another's Python on small images."""
        loader = partial(
            DataLoader,
            self,
            sampler=batches,
            batch_size=None,
            num_workers=workers,
            pin_memory=pinned,
            generator=torch.Generator(),  # or starting the loader would draw from the global one
        )
        return (
            _start_with_signals_blocked(loader)
            if workers and hasattr(signal, "sigwaitinfo")
            else iter(loader())
        )

    def __getitem__(self, indices: Sequence[int]) -> Tensor | list[str]:
        """The pixels, or a message for each file that failed: raised, it would come back as a traceback."""
        pixels, failures = [], []
        for index in indices:
            try:
                pixels.append(self._pixels(self.sources[index]))
            except UserError as error:
                failures.append(str(error))
        return failures or torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous()

    def _pixels(self, source: Source) -> np.ndarray:
        if isinstance(source, Path):
            return decoding.decode(source, self.size, self.levels)
        return source if len(source) == self.size else decoding.fit(Image.fromarray(source), self.size)


@dataclass
class Data:
    train: Images  # the labelled images come first
    labelled: int
    test: Images
    classes: int
    val: Images | None = None


def load_data(catalogue: Catalogue, options: Options, device: torch.device, *, check: bool = True) -> Data:
    """With `check`, images that will stream are read once now, so a corrupt one cannot end a long run."""
    size = catalogue.image_size
    train = [*catalogue.train, *((source, -1) for source in catalogue.unlabelled)]
    gib = (len(train) + len(catalogue.test) + len(catalogue.val)) * 3 * size**2 / 2**30
    streamed = gib > options.max_resident
    if streamed:
        note(f"the decoded images ({gib:.3g} GiB) exceed --max-resident, so they are streamed")
    failures: list[str] = []

    def load(split: Split) -> Images:
        decoder = Decoder([source for source, _ in split], size, catalogue.levels)
        labels = [label for _, label in split]
        pixels = torch.empty(0 if streamed else len(split), 3, size, size, dtype=torch.uint8, device=device)
        if check or not streamed:
            for indices, decoded in decode_all(decoder, options.workers, options.progress, failures):
                if not streamed:
                    pixels[indices.start : indices.stop] = decoded
        return (
            StreamedImages(decoder, labels, device, options.workers)
            if streamed
            else ResidentImages(pixels, labels)
        )

    data = Data(load(train), len(catalogue.train), load(catalogue.test), catalogue.classes)
    data.val = load(catalogue.val) if catalogue.val else None
    raise_failures(failures)
    return data


def decode_all(
    decoder: Decoder, workers: int, progress: bool, failures: list[str]
) -> Iterator[tuple[range, Tensor]]:
    """Every chunk that can be read. The files that cannot are added to `failures`."""
    count = len(decoder.sources)
    chunks = [range(start, min(start + 64, count)) for start in range(0, count, 64)]
    workers = min(workers, len(chunks) // 4, os.cpu_count() or 1)  # each takes a while to start
    with progress_bar(progress, total=count, desc="reading", unit="image", delay=1, leave=False) as bar:
        for chunk, outcome in zip(chunks, decoder.attempts(chunks, workers), strict=True):
            bar.update(len(chunk))
            if isinstance(outcome, Tensor):
                yield chunk, outcome
            else:
                failures += outcome


def raise_failures(failures: Sequence[str]) -> None:
    if len(failures) > 1:
        for failure in failures:
            note(failure)
        raise UserError(f"cannot read the {len(failures):,} images listed above")
    if failures:
        raise UserError(failures[0])


def _or_raise(outcome: Tensor | list[str]) -> Tensor:
    if isinstance(outcome, Tensor):
        return outcome
    raise UserError("; ".join(outcome))


def _start_with_signals_blocked(loader: Any) -> Iterator[Any]:
    """Start workers that outlive a signal to the whole job, so that the run can end its step and save.

    A worker's death makes PyTorch raise wherever the main process happens to be. The signals are blocked
    from before the fork, because a handler set in the worker would come too late for some.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iter(loader(multiprocessing_context="fork", worker_init_fn=_exit_on_parent_sigterm))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _exit_on_parent_sigterm(worker: int) -> None:
    """The parent's own SIGTERM is how it ends its workers when it exits."""

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
