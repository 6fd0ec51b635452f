"""The run folder's life: train, evaluate, save, and resume.

All randomness is a function of the seed and the step, so a checkpoint holds no generator and a resumed
run repeats an unbroken one.
"""

import hashlib
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import filelock
import torch
from lightning.fabric import Fabric
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from . import checkpoints, records
from .catalogue import Catalogue
from .data import Images, load_data
from .errors import INTERRUPTED, Diverged, UserError, note
from .imaging import MEAN, STD
from .invocation import Invocation
from .progress import progress_bar
from .records import Record, RecordFormat
from .settings import EVALUATIONS, Options, RunSettings

RECORDED_LOSSES = 1000  # later steps appear only in the curve's means
GPU_STEPS_PER_SYNC = 32  # the host waits for a GPU only this often


class Run(ABC):
    """An experiment fills in the abstract methods, which stand in the order in which a run calls them."""

    MODEL_FILE: ClassVar[str] = "model.pt"
    HEADLINE: ClassVar[str] = "top1"  # the accuracy beside the progress bar

    mean: Sequence[float] = MEAN  # of the pixels, for the network's input
    std: Sequence[float] = STD
    model: Any
    optimizer: torch.optim.Optimizer
    steps_per_epoch: int

    @abstractmethod
    def build(self) -> None:
        """Set `model` and `steps_per_epoch`. No image has been read, and no other process started."""

    @abstractmethod
    def set_up(self) -> None:
        """Set `optimizer`, and whatever else needs the data, the device or the other processes."""

    @abstractmethod
    def batches(self) -> Iterator[tuple[Tensor, ...]]:
        """This process's arguments to `train_on`, for each step from `done` on."""

    @abstractmethod
    def train_on(self, *batch: Tensor) -> Tensor:
        """Take one step and return its loss, without waiting for the device."""

    @abstractmethod
    def evaluate_for_curve(self) -> Record:
        """Results by name, under keys of `EVALUATIONS`. Only the first process evaluates."""

    @abstractmethod
    def evaluate_final(self) -> Record: ...

    @abstractmethod
    def final_weights(self) -> dict[str, Any]:
        """The weights for `MODEL_FILE`."""

    def preprocessing(self) -> dict[str, Any]:
        """What the user of the trained network must do to images."""
        return {
            "image_size": self.catalogue.image_size,
            "mean": list(self.mean),
            "std": list(self.std),
            "pixel_ranges": {kind: list(span) for kind, span in self.catalogue.levels.ranges.items()},
            "clip": self.catalogue.levels.clip,
        }

    def extra_state(self) -> dict[str, Any]:
        """Objects other than the model and the optimiser whose `state_dict` a checkpoint keeps."""
        return {}

    @classmethod
    def start_or_resume(cls, settings: RunSettings, options: Options, catalogue: Catalogue) -> int:
        """Start or resume a run, and return the process's exit code."""
        stored = RecordFormat(type(settings))
        if record := stored.progress(options.out):
            stored.require_run(options.out, record, settings, catalogue.describe())
            if record["status"] != "unfinished":
                return cls._print_outcome(record, options)
        fabric = make_fabric(settings, options)
        invocation = Invocation(options, fabric.device)
        with ExitStack() as stack:
            if fabric.is_global_zero:
                options.out.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(options.out / ".lock", timeout=0))
                except filelock.Timeout:
                    raise UserError(f"another process is already training in {options.out}") from None
                cls._refuse_to_overwrite(record, options)
            try:
                run = cls(fabric, invocation, catalogue, settings, options)
                with invocation.catching_signals():
                    run.train()
            except torch.OutOfMemoryError:
                raise UserError(
                    "the device ran out of memory: lower --max-resident or --batch-size"
                ) from None
        if not fabric.is_global_zero:
            return 0
        code = cls._print_outcome(run.record, options)
        return INTERRUPTED if invocation.interrupted and run.record["status"] == "unfinished" else code

    def __init__(
        self, fabric: Fabric, invocation: Invocation, catalogue: Catalogue, settings: Any, options: Options
    ) -> None:
        self.fabric, self.invocation, self.catalogue = fabric, invocation, catalogue
        self.settings, self.options = settings, options
        self.format = RecordFormat(type(settings))
        self.record = self.format.new(settings, catalogue.describe(), 0)
        self.record |= {"class_names": catalogue.class_names[: catalogue.classes], "chance": catalogue.chance}

        # Whatever can be wrong with the model, the checkpoint or the data fails before other processes start.
        torch.manual_seed(settings.seed)
        self.build()
        self.total_steps = settings.total_steps(self.steps_per_epoch)
        self.epochs = math.ceil(self.total_steps / self.steps_per_epoch)
        self.eval_interval = max(1, round(settings.eval_every * self.steps_per_epoch))
        self.record |= {"total_steps": self.total_steps, "steps_per_epoch": self.steps_per_epoch}
        checkpoint = self._read_checkpoint(settings)
        self.data = load_data(
            catalogue, options, fabric.device, check=fabric.is_global_zero and not checkpoint
        )
        fabric.launch()
        self.set_up()

        self.done = 0
        self.losses = torch.zeros(self.total_steps, device=fabric.device)
        if checkpoint:
            self._resume(checkpoint)
        self.earlier_invocations = self.record["sittings"]

    # What experiments have in common

    def fit_batch_size(self, wanted: int, images: int) -> None:
        """Set `batch_size` and `steps_per_epoch`. Only `--quick` may shrink the batch to fit a few images."""
        self.batch_size, devices = wanted, self.settings.devices
        if images < wanted:
            self.batch_size = images - images % devices
            if not self.options.quick or self.batch_size < 2 * devices:
                raise UserError(f"--batch-size {wanted} is more than the {images} training image(s)")
            note(f"there are only {images} training images, so the batch size is {self.batch_size}")
            self.settings = replace(self.settings, batch_size=self.batch_size)
        self.steps_per_epoch = images // self.batch_size

    def prepare_for_devices(self, model: nn.Module) -> Any:
        if self.settings.devices > 1 and self.fabric.device.type == "cuda":
            model = convert_sync_batchnorm(model)
        elif self.settings.devices > 1:
            note("whitening is synchronised, but BatchNorm is not: PyTorch's SyncBatchNorm needs GPUs")
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        return model

    def epochs_left(self) -> Iterator[tuple[int, int]]:
        """Each epoch, with the number of its steps that are already done."""
        first, skipped = divmod(self.done, self.steps_per_epoch)
        for epoch in range(first, self.epochs):
            yield epoch, skipped if epoch == first else 0

    def shuffled(self, epoch: int) -> Tensor:
        """The indices (steps, batch) of an epoch's training images. A last, partial batch is dropped."""
        order = torch.randperm(len(self.data.train), generator=self.generator("order", epoch))
        return order[: self.steps_per_epoch * self.batch_size].view(self.steps_per_epoch, -1)

    def generator(self, *purpose: object) -> torch.Generator:
        return torch.Generator().manual_seed(_derive(self.settings.seed, *purpose))

    def with_noise(self, images: Images, indices: Tensor, *shape: int) -> Iterator[tuple[Tensor, ...]]:
        """For each row of `indices`, this process's share of the images, their labels, and uniform noise.

        Each image has the same noise, of this `shape`, on any number of devices.
        """
        seed, rank, device = self.settings.seed, self.fabric.global_rank, self.fabric.device
        count = indices.shape[1]
        share = count // self.fabric.world_size
        mine = slice(rank * share, (rank + 1) * share)
        source = torch.Generator(device)
        for pixels, labels in images.batches(indices[:, mine].unbind()):
            torch.manual_seed(_derive(seed, "dropout", self.done, rank))
            source.manual_seed(_derive(seed, "views", self.done))
            yield pixels, labels, torch.rand(count, *shape, generator=source, device=device)[mine]

    # The loop

    def train(self) -> None:
        """Train until the run is finished, has diverged or is asked to stop, and leave it saved."""
        try:
            complete = self._train()
            self._save()  # also when complete, since the last evaluation may outlast a scheduler's patience
            if complete:
                self._finish()
        except Diverged as error:
            self.record |= {"status": "diverged", "cause": f"{error} by step {self.done}"}
            self._write_record()
        self.fabric.barrier()

    def _train(self) -> bool:
        batches = self.batches()
        saved = self.invocation.elapsed
        shown: dict[str, str] = {}
        if not self.record["curve"]:
            self._evaluate_if_due()
            self._write_record()
        visible = self.options.progress and self.fabric.is_global_zero
        with progress_bar(visible, total=self.total_steps, initial=self.done, unit="step") as bar:
            while self.done < self.total_steps:
                start = self.done
                with self.invocation.timing("training"):
                    for _ in range(self._steps_until_sync()):
                        self.losses[self.done] = self.train_on(*self._next(batches))
                        self.done += 1
                recent = self.fabric.all_reduce(self.losses[start : self.done].clone(), reduce_op="mean")
                assert isinstance(recent, Tensor)
                self.losses[start : self.done] = recent
                if not math.isfinite(loss := recent.mean().item()):
                    raise Diverged("the loss is not finite")
                self._evaluate_if_due()

                shown["loss"] = f"{loss:.3f}"
                if self.record["curve"] and self.HEADLINE in (latest := self.record["curve"][-1]["running"]):
                    shown[self.HEADLINE] = f"{latest[self.HEADLINE]:.1f}%"
                bar.set_postfix(shown, refresh=False)
                bar.update(self.done - start)
                if self.done < self.total_steps and self._any_process(self.invocation.should_stop):
                    return False
                if self.invocation.elapsed - saved >= self.options.checkpoint_every:
                    self._save()
                    saved = self.invocation.elapsed
        return True

    def _next(self, batches: Iterator[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        try:
            return next(batches)
        except UserError:  # a streamed image has gone, and the steps so far need not
            if self.done:
                self._save()
            raise

    def _steps_until_sync(self) -> int:
        steps = 1 if self.fabric.device.type == "cpu" else GPU_STEPS_PER_SYNC
        if self.settings.eval_every:
            steps = min(steps, self.eval_interval - self.done % self.eval_interval)
        return min(steps, self.total_steps - self.done)

    def _evaluate_if_due(self) -> None:
        if self.settings.eval_every and (
            self.done % self.eval_interval == 0 or self.done == self.total_steps
        ):
            curve = self.record["curve"]
            since = self.losses[curve[-1]["step"] : self.done].mean().item() if curve else None
            point = {"step": self.done, "epoch": self.done / self.steps_per_epoch, "loss": since}
            curve.append(point | self._evaluate(self.evaluate_for_curve))
            self._update_record()
            seconds = round(records.seconds(self.record, "training"), 3)
            self.record.setdefault("curve_seconds", {})[str(self.done)] = seconds

    def _evaluate(self, evaluation: Callable[[], Record]) -> Record:
        """Evaluate in the first process, and give all of them its results or its failure."""
        outcome: Record | Diverged = {}
        if self.fabric.is_global_zero:
            with self.invocation.timing("evaluation"), torch.no_grad():
                try:
                    outcome = evaluation()
                except Diverged as error:
                    outcome = error
        outcome = self.fabric.broadcast(outcome)
        if isinstance(outcome, Diverged):
            raise outcome
        return outcome

    def _any_process(self, flag: bool) -> bool:
        return bool(
            self.fabric.all_reduce(torch.tensor(int(flag), device=self.fabric.device), reduce_op="sum")
        )

    # The files

    def _finish(self) -> None:
        self.record |= {"status": "finished", "final": self._evaluate(self.evaluate_final)}
        if self.fabric.is_global_zero:
            content = {
                "settings": self.record["settings"],
                "preprocessing": self.preprocessing(),
                "classes": self.record["class_names"] if self.catalogue.classes > 1 else [],
            }
            checkpoints.save(self.options.out / self.MODEL_FILE, content | self.final_weights())
            self._write_record()
            (self.options.out / checkpoints.CHECKPOINT).unlink(missing_ok=True)

    def _save(self) -> None:
        if self.fabric.is_global_zero:
            self._update_record()
            content = {
                "record": self.record,
                "model": self.model.state_dict(),
                "optimizer": self.optimizer.state_dict()["state"],
                "losses": self.losses,
                **{name: part.state_dict() for name, part in self.extra_state().items()},
            }
            checkpoints.save(self.options.out / checkpoints.CHECKPOINT, content)
            self._write_record()

    def _read_checkpoint(self, settings: RunSettings) -> dict[str, Any] | None:
        if not (path := self.options.out / checkpoints.CHECKPOINT).exists():
            return None
        parts = ("record", "model", "optimizer", "losses")
        content = checkpoints.load(path, "a checkpoint of train.py", parts, checkpoints.START_AGAIN)
        record = self.format.checked(content["record"], path)
        self.format.require_run(self.options.out, record, settings, self.record["data"])
        return content

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        self.record |= checkpoint["record"]
        self.done = self.record["step"]
        try:
            self.model.load_state_dict(checkpoint["model"])
            # Only the state, since whether the optimiser is capturable belongs to this invocation.
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": checkpoint["optimizer"]})
            for name, part in self.extra_state().items():
                part.load_state_dict(checkpoint[name])
            self.losses.copy_(checkpoint["losses"])
        except torch.OutOfMemoryError:
            raise
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"{self.options.out / checkpoints.CHECKPOINT} does not fit the network ({str(error)[:200]}): "
                f"use the package versions in its record, or {checkpoints.START_AGAIN}"
            ) from None
        note(f"resuming at step {self.done} of {self.total_steps}")

    def _update_record(self) -> None:
        losses = self.losses[: min(self.done, RECORDED_LOSSES)].tolist()
        self.record["step"] = self.done
        self.record["losses"] = [float(f"{loss:.8g}") if math.isfinite(loss) else None for loss in losses]
        self.record["sittings"] = [*self.earlier_invocations, self.invocation.describe()]

    def _write_record(self) -> None:
        if self.fabric.is_global_zero:
            self._update_record()
            records.write_record(self.options.out / records.FILE_NAME, self.record)

    @classmethod
    def _refuse_to_overwrite(cls, record: Record | None, options: Options) -> None:
        resumable = (options.out / checkpoints.CHECKPOINT).exists()
        # A run that was killed between writing its network and its last record may write the network again.
        at_its_end = resumable and record and record["step"] == record["total_steps"]
        if (path := options.out / cls.MODEL_FILE).exists() and not at_its_end:
            raise UserError(
                f"{path} has no record of a finished run beside it, and would be overwritten: "
                "move it away, or choose another --out"
            )
        if record and not resumable:
            note(f"{options.out} had reached step {record['step']} but has no checkpoint, so it starts again")

    @classmethod
    def _print_outcome(cls, record: Record, options: Options) -> int:
        if record["status"] == "diverged":
            raise UserError(f"the run in {options.out} diverged: {record.get('cause')}; lower --lr or --T")
        if record["status"] == "unfinished":
            print(f"stopped at step {record['step']} of {record['total_steps']}; the same command resumes")
            return 0
        print(f"finished {record['step']} steps in {records.seconds(record, 'total'):.0f} s: {options.out}")
        final = record["final"]
        for kind, results in final.items():
            figures = "  ".join(
                f"{name} {value:.4g}"
                for name, value in results.items()
                if value is not None and not (name.endswith("top5") and record["data"]["classes"] <= 5)
            )
            if kind == "running" or results != final["running"]:
                print(f"{EVALUATIONS.get(kind, kind)}: {figures}")
        if not (options.out / cls.MODEL_FILE).exists():
            note(f"{options.out / cls.MODEL_FILE} is gone: use another --out to train the network again")
        return 0


def make_fabric(settings: RunSettings, options: Options) -> Fabric:
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    try:
        fabric = Fabric(
            accelerator=options.accelerator,
            devices=settings.devices,
            strategy="ddp" if settings.devices > 1 else "auto",
            precision="bf16-mixed" if settings.precision == "bfloat16" else "32-true",
        )
    except Exception as error:  # Fabric's configuration errors share no narrower type
        raise UserError(f"cannot use {settings.devices} {options.accelerator} device(s): {error}") from None
    if options.graph and fabric.device.type != "cuda":
        raise UserError(f"--graph needs a CUDA device, and this run is on the {fabric.device.type.upper()}")
    if fabric.device.type == "cuda":
        torch.cuda.set_device(fabric.device)
        torch.backends.cudnn.benchmark = True
    return fabric


def _derive(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7], "big")
