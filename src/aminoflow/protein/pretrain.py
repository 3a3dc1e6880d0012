"""Pretraining an encoder on prepared sequences, from scratch or from trained weights."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from aminoflow import atomic
from aminoflow.arguments import public
from aminoflow.choices import Device, Optimizer, Parallel, Precision, require_choice
from aminoflow.errors import InputError, require_at_least
from aminoflow.models.architecture import PRESETS, Architecture
from aminoflow.models.esm import Esm, empty_esm, random_weights
from aminoflow.models.folder import CARD, CONFIG, FILES, ModelFolder, save_model
from aminoflow.protein import budget
from aminoflow.protein.language_modelling import LanguageModelling
from aminoflow.protein.recipes import Recipe, recipe_for
from aminoflow.sequences.options import PathArgument
from aminoflow.sequences.prepared.shards import Prepared
from aminoflow.training import sharding
from aminoflow.training.devices import Placement
from aminoflow.training.history import SUMMARY
from aminoflow.training.launch import run_ranks
from aminoflow.training.loop import Plan, train
from aminoflow.training.ranks import Ranks
from aminoflow.training.run_folder import open_run_folder

log = logging.getLogger(__name__)


@public
def pretrain(
    data: PathArgument,
    output: PathArgument,
    *,
    model: PathArgument,
    warm_start: bool = False,
    steps: int | None = None,
    batch_tokens: int | None = None,
    optimizer: Optimizer = "adamw",
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    dropout: float | None = None,
    seed: int = 0,
    checkpoint_every: int | None = None,
    validate_every: int | None = None,
    micro_batch_tokens: int | None = None,
    activation_checkpointing: bool = False,
    parallel: Parallel = "auto",
    nproc: int = 1,
    device: Device = "auto",
    precision: Precision = "auto",
) -> dict[str, Any]:
    """Train on the folder that `prepare` wrote, and return what `metrics.json` then holds.

    Settings left as None come from the model's published recipe. The same call resumes a run that
    was stopped, and one with more `steps` extends it.
    """
    require_choice("optimizer", optimizer, Optimizer)
    require_choice("parallel", parallel, Parallel)
    require_at_least(0, seed=seed, learning_rate=learning_rate, warmup_steps=warmup_steps)
    require_at_least(0, dropout=dropout, validate_every=validate_every)
    require_at_least(1, steps=steps, batch_tokens=batch_tokens, checkpoint_every=checkpoint_every)
    require_at_least(1, micro_batch_tokens=micro_batch_tokens)
    if dropout is not None and dropout >= 1:
        raise InputError(f"--dropout is {dropout}", fix="Give a share below 1, such as 0.1.")
    job = _Job(
        data=Path(data),
        output=Path(output),
        model=model,
        warm_start=warm_start,
        steps=steps,
        batch_tokens=batch_tokens,
        optimizer=optimizer,
        learning_rate=learning_rate,
        warmup_steps=warmup_steps,
        dropout=dropout,
        seed=seed,
        checkpoint_every=checkpoint_every,
        validate_every=validate_every,
        micro_batch_tokens=micro_batch_tokens,
        activation_checkpointing=activation_checkpointing,
        parallel=parallel,
    )
    return run_ranks(partial(_pretrain, job), nproc, device, precision)


@dataclass(frozen=True, kw_only=True)
class _Job:
    data: Path
    output: Path
    model: PathArgument
    warm_start: bool
    steps: int | None
    batch_tokens: int | None
    optimizer: Optimizer
    learning_rate: float | None
    warmup_steps: int | None
    dropout: float | None
    seed: int
    checkpoint_every: int | None
    validate_every: int | None
    micro_batch_tokens: int | None
    activation_checkpointing: bool
    parallel: Parallel


def _pretrain(job: _Job, ranks: Ranks, placement: Placement) -> dict[str, Any]:
    data = Prepared(job.data)
    architecture, start = _starting_point(job)
    recipe = recipe_for(architecture, job.warm_start, job.steps)
    names = "batch_tokens", "optimizer", "learning_rate", "warmup_steps"
    chosen = {name: getattr(job, name) for name in names}
    recipe = replace(recipe, **{name: value for name, value in chosen.items() if value is not None})
    identity = {
        "the data": data.digest,
        "--model": start.digest if start else str(architecture),
        "--warm-start": job.warm_start,
        "--seed": job.seed,
        "--batch-tokens": recipe.batch_tokens,
        "--optimizer": None if recipe.optimizer == "adamw" else recipe.optimizer,
        "--learning-rate": recipe.learning_rate,
        # As given: the default follows --steps, which may grow.
        "--warmup-steps": job.warmup_steps,
        "--dropout": architecture.dropout,
    }
    with open_run_folder(job.output, ranks, CARD, (*FILES, SUMMARY)) as folder:
        if (job.output / CONFIG).exists() and not folder.has_checkpoints():
            raise InputError(
                "already holds a model, and no checkpoint to carry on from",
                file=job.output,
                fix="Choose another output folder. To train that model further, pass it as "
                "--model with --warm-start.",
            )
        _announce(job, data, recipe, ranks, placement)
        esm, micro_batch = _build(job, architecture, recipe, ranks, placement)
        sharding.fill(esm, start.weights() if start else random_weights(architecture, job.seed))
        workload = LanguageModelling(data, architecture, recipe, job.seed, ranks, placement)
        plan = Plan(
            recipe=identity,
            steps=recipe.steps,
            micro_batch=micro_batch,
            validate_every=_validate_every(job, data, recipe),
            checkpoint_every=job.checkpoint_every,
            clip_norm=recipe.clip_norm,
            seed=job.seed,
            title="Pretraining",
        )
        replaying = budget.replaying(esm, ranks)
        standing = train(esm, workload, plan, folder, ranks, placement, replaying)
        metrics = {"steps": standing.step, "validation": standing.validation(), "baseline": {}}
        if metrics["validation"]:
            unigram = workload.unigram_perplexity()
            metrics["baseline"] = {"masked_perplexity": unigram}
            if unigram:
                log.info("Letter frequencies alone give masked_perplexity %.4g", unigram)
        weights = sharding.gather_weights(esm, ranks)
        if ranks.leader:
            training = {
                "command": "pretrain",
                "model": str(job.model),
                "model_digest": start and start.digest,
                "data_digest": data.digest,
                "seed": job.seed,
                **asdict(recipe),
            }
            save_model(job.output, architecture, weights, training)
            atomic.write_json(job.output / SUMMARY, metrics)
            log.info("Wrote the model to %s", job.output)
    return metrics


def _starting_point(job: _Job) -> tuple[Architecture, ModelFolder | None]:
    """The model's shape, and the folder of its first weights if they are not to be random."""
    preset = PRESETS.get(job.model.lower()) if isinstance(job.model, str) else None
    if preset and not job.warm_start:
        architecture, start = preset.architecture, None
    else:
        folder = ModelFolder(job.model)
        architecture, start = folder.architecture, folder if job.warm_start else None
    if start:
        start.require_language_head("pretraining")
    if job.dropout is not None:
        architecture = replace(architecture, dropout=job.dropout)
    return architecture, start


def _build(
    job: _Job, architecture: Architecture, recipe: Recipe, ranks: Ranks, placement: Placement
) -> tuple[Esm, int]:
    """The model on its device, not yet filled, and the tokens of its first micro-batch."""
    esm = empty_esm(architecture)
    esm.recompute_activations = job.activation_checkpointing
    tokens = recipe.steps * recipe.batch_tokens / ranks.size
    esm.compute_in(placement.dtype, placement.device, tokens, placement.fp8)
    too_large = ranks.size > 1 and budget.needs_sharding(architecture, placement)
    shards = 1
    if job.parallel == "fsdp" or (job.parallel == "auto" and too_large):
        if job.optimizer == "muon":
            raise InputError(
                "--optimizer muon needs whole matrices, and FSDP2 would shard this model",
                fix="Add --parallel ddp if the model fits one GPU, or leave out --optimizer.",
            )
        log.info("Sharding the model with FSDP2")
        sharding.shard(esm, list(esm.blocks), placement)
        shards = ranks.size
    esm.to_empty(device=placement.device)
    # A pass keeps a whole FP8 copy of the weights for its way back, even of sharded ones.
    bytes_a_weight = budget.TRAINED_BYTES_A_WEIGHT / shards + (placement.fp8 and shards > 1)
    return esm, job.micro_batch_tokens or budget.first_micro_batch(esm, placement, bytes_a_weight)


def _validate_every(job: _Job, data: Prepared, recipe: Recipe) -> int:
    if job.validate_every == 0:
        return 0
    if not data.split("validation").sequences:
        log.warning("%s has no validation split, so no perplexity is measured", job.data)
        return 0
    # About ten points on the curve, unless validating would then rival the training itself.
    return job.validate_every or min(1000, max(recipe.steps // 10, 2**20 // recipe.batch_tokens, 1))


def _announce(job: _Job, data: Prepared, recipe: Recipe, ranks: Ranks, where: Placement) -> None:
    split = data.split("train")
    if not split.sequences:
        raise InputError(
            "has no training sequences",
            file=job.data,
            fix="Prepare it again with a smaller --validation and --test.",
        )
    log.info(
        "Pretraining %s from %s on %s",
        job.model,
        "its trained weights"
        if job.warm_start
        else "random weights (--warm-start keeps trained ones)",
        ranks.describe(where),
    )
    passes = recipe.steps * recipe.batch_tokens / (split.residues + 2 * split.sequences)
    log.info(
        "%s steps of %s tokens, about %s passes over %s sequences; peak learning rate %g",
        f"{recipe.steps:,}",
        f"{recipe.batch_tokens:,}",
        f"{passes:,.0f}" if passes >= 10 else f"{passes:.2g}",
        f"{split.sequences:,}",
        recipe.learning_rate,
    )
    if passes > 1000 and job.steps is None:
        log.warning("the published recipe suits far more data; set --steps and --batch-tokens")
