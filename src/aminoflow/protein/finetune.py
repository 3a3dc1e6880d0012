"""Fine-tuning an encoder on labelled sequences."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from aminoflow import atomic
from aminoflow.arguments import public
from aminoflow.choices import Device, Long, Method, Precision, SplitBy, SplitName, require_choice
from aminoflow.errors import InputError, require_at_least
from aminoflow.models.folder import CARD, CONFIG, FILES, HEAD, ModelFolder, save_model
from aminoflow.models.heads import TaskHead
from aminoflow.models.lora import add_adapters, merged_weights
from aminoflow.protein import budget
from aminoflow.protein.finetuning.baseline import fit_baseline
from aminoflow.protein.finetuning.dataset import SPLITS, Dataset, Inputs, load_dataset
from aminoflow.protein.finetuning.held_out import write_held_out
from aminoflow.protein.finetuning.learners import EncoderLearner, Learner, embed_once
from aminoflow.protein.finetuning.report import Outcome, report_html
from aminoflow.protein.finetuning.settings import Settings, choose_settings
from aminoflow.protein.finetuning.supervised import Supervised
from aminoflow.protein.queries import require_rereadable
from aminoflow.protein.runner import Runner
from aminoflow.sequences.options import LabelOptions, PathArgument, ReadOptions
from aminoflow.sequences.text import counted
from aminoflow.training.devices import Placement
from aminoflow.training.history import SUMMARY, read_history
from aminoflow.training.launch import run_ranks
from aminoflow.training.loop import Plan
from aminoflow.training.loop import train as run_loop
from aminoflow.training.ranks import Ranks
from aminoflow.training.run_folder import open_run_folder

log = logging.getLogger(__name__)

REPORT, PREDICTIONS = "report.html", "held_out.csv"
WRITTEN = (*FILES, SUMMARY, REPORT, PREDICTIONS)
# What a resumed run must repeat, and what a user calls it.
RECIPE = {
    "data_digest": "the data",
    "model_digest": "--model",
    "method": "--method",
    "lora_rank": "--lora-rank",
    "batch_size": "--batch-size",
    "learning_rate": "--learning-rate",
    "seed": "--seed",
}


@public
def finetune(
    train: PathArgument,
    output: PathArgument,
    *,
    model: PathArgument,
    val: PathArgument | None = None,
    test: PathArgument | None = None,
    method: Method = "full",
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    patience: int | None = None,
    lora_rank: int = 8,
    val_fraction: float | None = None,
    split_by: SplitBy = "sequence",
    split_identity: float | None = None,
    reading: ReadOptions | None = None,
    labels: LabelOptions | None = None,
    long: Long = "window",
    seed: int = 0,
    checkpoint_every: int | None = None,
    micro_batch_tokens: int | None = None,
    activation_checkpointing: bool = False,
    nproc: int = 1,
    device: Device = "auto",
    precision: Precision = "auto",
) -> dict[str, Any]:
    """Write a model folder and `report.html`, and return what `metrics.json` then holds.

    Settings left as None are chosen from the data and the model. The same call resumes a run that
    was stopped.
    """
    require_choice("method", method, Method)
    require_choice("split_by", split_by, SplitBy)
    require_at_least(1, epochs=epochs, batch_size=batch_size, patience=patience)
    require_at_least(1, lora_rank=lora_rank, checkpoint_every=checkpoint_every)
    require_at_least(1, micro_batch_tokens=micro_batch_tokens)
    require_at_least(1e-12, learning_rate=learning_rate)
    require_at_least(0, seed=seed)
    if split_by == "position" and split_identity is not None:
        raise InputError(
            "--split-by position cannot go with --split-identity", fix="Give only one."
        )
    if method != "full" and precision == "fp8":
        raise InputError(
            f"--method {method} cannot go with --precision fp8",
            fix="Leave out --precision, or use --method full.",
        )
    files = dict(zip(SPLITS, (train, val, test), strict=True))
    inputs = Inputs(
        files={split: path for split, path in files.items() if path is not None},
        reading=reading or ReadOptions(),
        labels=labels or LabelOptions(),
        long=long,
        val_fraction=val_fraction,
        split_by=split_by,
        split_identity=split_identity,
    )
    job = _Job(
        inputs=inputs,
        output=Path(output),
        model=model,
        method=method,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        patience=patience,
        lora_rank=lora_rank,
        seed=seed,
        checkpoint_every=checkpoint_every,
        micro_batch_tokens=micro_batch_tokens,
        activation_checkpointing=activation_checkpointing,
    )
    return run_ranks(partial(_finetune, job), nproc, device, precision)


@dataclass(frozen=True, kw_only=True)
class _Job:
    inputs: Inputs
    output: Path
    model: PathArgument
    method: Method
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    patience: int | None
    lora_rank: int
    seed: int
    checkpoint_every: int | None
    micro_batch_tokens: int | None
    activation_checkpointing: bool


def _finetune(job: _Job, ranks: Ranks, placement: Placement) -> dict[str, Any]:
    require_rereadable(ranks, job.inputs.reading, *job.inputs.files.values())
    start = ModelFolder(job.model)
    _check_output(job.output, start)
    dataset = load_dataset(job.inputs, start.architecture, job.seed, ranks)
    settings = choose_settings(
        job.method,
        start.architecture.width,
        len(dataset.indices("train")),
        job.epochs,
        job.batch_size,
        job.learning_rate,
        job.patience,
    )
    described = {
        "model": str(job.model),
        "model_digest": start.digest,
        "data_digest": dataset.digest(),
        "method": job.method,
        **({"lora_rank": job.lora_rank} if job.method == "lora" else {}),
        "epochs": settings.epochs,
        "batch_size": settings.batch_size,
        "learning_rate": settings.learning_rate,
        "seed": job.seed,
    }
    log.info(
        "Fine-tuning %s (%s) on %s: up to %s of %s, learning rate %g",
        job.model,
        job.method,
        ranks.describe(placement),
        counted(settings.epochs, "epoch"),
        counted(settings.steps_an_epoch, "step"),
        settings.learning_rate,
    )
    with ExitStack() as stack:
        folder = stack.enter_context(
            open_run_folder(job.output, ranks, CARD, WRITTEN, replaces=True)
        )
        torch.manual_seed(job.seed)
        head = TaskHead(dataset.spec, start.architecture.width)
        learner: Learner
        if job.method == "frozen":
            scratch = folder.checkpoints / "features"
            atomic.make_folder(scratch)
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            runner = Runner(start, placement, job.micro_batch_tokens)
            learner = embed_once(runner, head, dataset, scratch, ranks)
            micro_batch, replaying = budget.MOST_TOKENS, None
        else:
            learner = _encoder_learner(job, start, head, dataset, settings, ranks, placement)
            micro_batch = job.micro_batch_tokens or _first_micro_batch(job, learner, placement)
            replaying = budget.replaying(learner.esm, ranks)
        workload = Supervised(dataset, learner, settings, job.seed, ranks, placement)
        plan = Plan(
            recipe={name: described.get(field) for field, name in RECIPE.items()},
            steps=settings.steps,
            micro_batch=micro_batch,
            validate_every=settings.steps_an_epoch,
            checkpoint_every=job.checkpoint_every,
            clip_norm=1.0,
            keep_best=workload.keep_best(),
            seed=job.seed,
            title="Fine-tuning",
        )
        standing = run_loop(learner.module, workload, plan, folder, ranks, placement, replaying)
        best_epoch = (standing.best_step or standing.step) // settings.steps_an_epoch
        log.info("Keeping epoch %d of %d", best_epoch, standing.step // settings.steps_an_epoch)
        splits: list[SplitName] = [split for split in SPLITS[1:] if dataset.indices(split)]
        predictions = {split: workload.predict(split, micro_batch) for split in splits}
        if ranks.leader:
            training = {"command": "finetune", **described, "best_epoch": best_epoch}
            save_model(
                job.output, start.architecture, _weights(job, start, learner), training, head
            )
        outcome = Outcome(
            dataset=dataset,
            settings=described,
            history=read_history(folder.working) if ranks.leader else [],
            steps_an_epoch=settings.steps_an_epoch,
            best_epoch=best_epoch,
            chosen_by=workload.keep_best().metric,
            metrics={split: workload.metrics(predictions[split], split) for split in splits},
            baseline=ranks.from_leader(partial(fit_baseline, dataset, splits)),
            judged_on=splits[-1],
            predictions=predictions[splits[-1]],
        )
        metrics = _summary(outcome)
        if ranks.leader:
            atomic.write_json(job.output / SUMMARY, metrics)
            atomic.write_text(job.output / REPORT, report_html(outcome))
            write_held_out(job.output / PREDICTIONS, dataset, predictions)
            folder.drop_unfinished()
            log.info("%s", outcome.verdict())
            log.info("Wrote the model and report.html to %s", job.output)
    return metrics


def _check_output(output: Path, start: ModelFolder) -> None:
    if not (output / CONFIG).exists():
        return
    if output.samefile(start.path) or not (output / HEAD).exists():
        raise InputError(
            "holds a model that fine-tuning would replace",
            file=output,
            fix="Choose another output folder.",
        )
    log.warning("%s holds a fine-tuned model, which this run will replace when it ends", output)


def _encoder_learner(
    job: _Job,
    start: ModelFolder,
    head: TaskHead,
    dataset: Dataset,
    settings: Settings,
    ranks: Ranks,
    placement: Placement,
) -> EncoderLearner:
    esm = start.load(placement.device, placement.dtype if job.method == "lora" else torch.float32)
    esm.recompute_activations = job.activation_checkpointing
    if esm.language_head:
        esm.language_head.requires_grad_(False)
    if job.method == "lora":
        add_adapters(esm, job.lora_rank)
    learner = EncoderLearner(esm, head, dataset, placement.device)
    tokens = settings.epochs * sum(learner.sizes[i] for i in dataset.indices("train")) / ranks.size
    esm.compute_in(placement.dtype, placement.device, tokens, placement.fp8)
    return learner


def _first_micro_batch(job: _Job, learner: EncoderLearner, placement: Placement) -> int:
    # Full tuning also keeps the best epoch's weights. LoRA holds only the frozen ones.
    full = budget.TRAINED_BYTES_A_WEIGHT + 4
    bytes_a_weight = full if job.method == "full" else placement.dtype.itemsize
    return budget.first_micro_batch(learner.esm, placement, bytes_a_weight)


def _weights(job: _Job, start: ModelFolder, learner: Learner) -> dict[str, torch.Tensor]:
    if not isinstance(learner, EncoderLearner):
        return dict(start.weights())
    if job.method == "lora":
        return merged_weights(learner.esm, start.weights())
    return learner.esm.state_dict()


def _summary(outcome: Outcome) -> dict[str, Any]:
    return {
        "task": outcome.dataset.spec.task,
        "validation": outcome.metrics["validation"],
        "test": outcome.metrics.get("test", {}),
        "baseline": outcome.baseline.metrics[outcome.judged_on],
        "baseline_method": outcome.baseline.method,
        "baseline_split": outcome.judged_on,
        "best_epoch": outcome.best_epoch,
        "sequences": {split: len(outcome.dataset.indices(split)) for split in SPLITS},
    }
