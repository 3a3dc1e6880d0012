"""Training one of torchvision's ResNets on a folder of images."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from aminoflow.arguments import public
from aminoflow.choices import Device, Precision, require_choice
from aminoflow.errors import InputError, require_at_least
from aminoflow.training.devices import Placement
from aminoflow.training.launch import run_ranks
from aminoflow.training.loop import Plan, train
from aminoflow.training.ranks import Ranks
from aminoflow.training.run_folder import open_run_folder
from aminoflow.vision.choices import Augment, ResNetName
from aminoflow.vision.classification import Classification, memory_format
from aminoflow.vision.folder import ImageFolder, read_image_folder
from aminoflow.vision.framing import Framing
from aminoflow.vision.loader import Loader, default_workers
from aminoflow.vision.schedule import Schedule, make_schedule
from aminoflow.vision.weights import DESCRIPTION, WEIGHTS, save_description, save_weights

log = logging.getLogger(__name__)

Metrics = dict[str, float | None]


@public
def resnet(
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    model: ResNetName = "resnet50",
    epochs: int = 90,
    batch_size: int = 256,
    learning_rate: float | None = None,
    lr_values: Sequence[float] | None = None,
    lr_milestones: Sequence[float] | None = None,
    momentum: float = 0.9,
    weight_decay: float = 1e-4,
    label_smoothing: float = 0.0,
    image_size: int = 224,
    augment: Augment = "crop",
    seed: int = 0,
    deterministic: bool = False,
    micro_batch_images: int | None = None,
    checkpoint_every: int | None = None,
    workers: int | None = None,
    nproc: int = 1,
    device: Device = "auto",
    precision: Precision = "auto",
) -> Metrics:
    """Train or resume, and return the last validation's `loss`, `top1` and `top5`.

    `batch_size` counts over all ranks. `learning_rate` is the schedule's peak.
    """
    require_choice("model", model, ResNetName)
    require_choice("augment", augment, Augment)
    require_at_least(0, weight_decay=weight_decay, seed=seed)
    require_at_least(1, epochs=epochs, checkpoint_every=checkpoint_every, workers=workers)
    require_at_least(2, batch_size=batch_size, micro_batch_images=micro_batch_images)
    require_at_least(8, image_size=image_size)
    for flag, share in {"--momentum": momentum, "--label-smoothing": label_smoothing}.items():
        if not 0 <= share < 1:
            raise InputError(f"{flag} is {share}", fix="Give a number of 0 or more, below 1.")
    if precision == "fp8":
        raise InputError("--precision fp8 is for protein models", fix="Leave out --precision.")
    if find_spec("torchvision") is None:
        raise InputError(
            "resnet needs torchvision, which is not installed",
            fix="Install the vision extra: in aminoflow's checkout, run pip install '.[vision]'.",
        )
    run = _Run(
        data=Path(data),
        output=Path(output),
        model=model,
        epochs=epochs,
        batch_size=batch_size,
        schedule=make_schedule(epochs, batch_size, learning_rate, lr_values, lr_milestones),
        momentum=momentum,
        weight_decay=weight_decay,
        label_smoothing=label_smoothing,
        framing=Framing(image_size, augment),
        seed=seed,
        deterministic=deterministic,
        micro_batch=micro_batch_images,
        checkpoint_every=checkpoint_every,
        workers=workers,
    )
    return run_ranks(run.on_rank, nproc, device, precision)


@dataclass(frozen=True, kw_only=True)
class _Run:
    data: Path
    output: Path
    model: ResNetName
    epochs: int
    batch_size: int
    schedule: Schedule
    momentum: float
    weight_decay: float
    label_smoothing: float
    framing: Framing
    seed: int
    deterministic: bool
    micro_batch: int | None
    checkpoint_every: int | None
    workers: int | None

    def on_rank(self, ranks: Ranks, placement: Placement) -> Metrics:
        images = read_image_folder(self.data)
        recipe = self._recipe(images)
        self._announce(images, ranks, placement)
        with ExitStack() as stack:
            folder = stack.enter_context(
                open_run_folder(self.output, ranks, DESCRIPTION, [WEIGHTS])
            )
            stack.enter_context(_kernel_choice(self.deterministic))
            workers = self.workers or default_workers(ranks)
            loader = Loader(self.framing, workers, ranks, pinned=placement.device.type == "cuda")
            workload = Classification(
                folder=images,
                loader=stack.enter_context(closing(loader)),
                ranks=ranks,
                placement=placement,
                schedule=self.schedule,
                batch_size=self.batch_size,
                momentum=self.momentum,
                weight_decay=self.weight_decay,
                label_smoothing=self.label_smoothing,
                seed=self.seed,
            )
            # A host that runs out of memory kills the process, so the loop cannot shrink to fit.
            micro_batch = 256 if placement.device.type in ("cuda", "hpu") else 32
            plan = Plan(
                recipe=recipe,
                steps=self.epochs * workload.steps_per_epoch,
                micro_batch=self.micro_batch or micro_batch,
                validate_every=workload.steps_per_epoch,
                checkpoint_every=self.checkpoint_every,
                seed=self.seed,
            )
            model = self._build(len(images.classes), placement.device)
            metrics = train(model, workload, plan, folder, ranks, placement).validation()
            if ranks.leader:
                save_weights(self.output, model)
                run = {"recipe": recipe, "epochs": self.epochs, "validation": metrics}
                save_description(self.output, self.model, images.classes, self.framing, run)
        return metrics

    def _recipe(self, images: ImageFolder) -> dict[str, Any]:
        return {
            "train/": images.train.fingerprint(),
            "val/": images.validation.fingerprint(),
            "--model": self.model,
            "--batch-size": self.batch_size,
            "--lr-values": self.schedule.values,
            "--lr-milestones": self.schedule.milestones,
            "--momentum": self.momentum,
            "--weight-decay": self.weight_decay,
            "--label-smoothing": self.label_smoothing,
            "--image-size": self.framing.size,
            "--augment": self.framing.augment,
            "--seed": self.seed,
        }

    def _announce(self, images: ImageFolder, ranks: Ranks, placement: Placement) -> None:
        log.info(
            "Training %s on %s: %s classes, %s training and %s validation images",
            self.model,
            ranks.describe(placement),
            *(f"{len(some):,}" for some in (images.classes, images.train, images.validation)),
        )
        if self.batch_size > len(images.train):
            log.warning(
                "--batch-size %s exceeds the training images, so batches repeat them",
                self.batch_size,
            )

    def _build(self, classes: int, device: torch.device) -> nn.Module:
        from torchvision.models import get_model

        torch.manual_seed(self.seed % 2**64)
        model = get_model(self.model, num_classes=classes)
        placed: nn.Module = model.to(device, memory_format=memory_format(device))
        return placed


@contextmanager
def _kernel_choice(deterministic: bool) -> Iterator[None]:
    """Kernels that repeat exactly, or else the fastest. The caller's settings come back after."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
        yield
