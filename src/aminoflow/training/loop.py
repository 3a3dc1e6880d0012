"""The training loop. It resumes from the newest checkpoint, and stops cleanly on a signal."""

import logging
import math
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from typing import Any, Generic, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from aminoflow import progress
from aminoflow.errors import InputError, Stopped, WorkError
from aminoflow.training.checkpoints import Checkpoints
from aminoflow.training.devices import Instant, Placement, Readback
from aminoflow.training.history import History
from aminoflow.training.ranks import Ranks
from aminoflow.training.replica import STEPS_TO_PROVE_FIT, Replica
from aminoflow.training.run_folder import RunFolder
from aminoflow.training.sharding import whole
from aminoflow.training.signals import StopRequest, handling_stop
from aminoflow.training.state import Standing, State
from aminoflow.training.workload import Batch, Finding, Share, Workload

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 600.0
SECONDS_BETWEEN_NOTES = 5.0


@dataclass(frozen=True)
class KeepBest:
    """End on the weights with the best validation `metric`, and stop once it stops improving."""

    metric: str
    higher_is_better: bool
    patience: int
    tie_breaker: str | None = None
    """An error, of which less is better."""

    def score(self, metrics: Mapping[str, float]) -> list[float]:
        """Greater is better. Empty when the metric is undefined."""
        if self.metric not in metrics:
            return []
        sign = 1 if self.higher_is_better else -1
        return [sign * metrics[self.metric], -metrics.get(self.tie_breaker or "", 0.0)]


@dataclass(frozen=True, kw_only=True)
class Plan:
    recipe: Mapping[str, Any]
    """Every setting that decides the result, by the name a user knows. A resumed run must match."""
    steps: int
    micro_batch: int
    validate_every: int
    """In steps. The last step is validated too. 0 turns validation off."""
    checkpoint_every: int | None = None
    """In steps. None saves every ten minutes."""
    clip_norm: float | None = None
    keep_best: KeepBest | None = None
    seed: int = 0
    title: str = "Training"


def train(
    model: nn.Module,
    workload: Workload[Share, Finding],
    plan: Plan,
    folder: RunFolder,
    ranks: Ranks,
    placement: Placement,
    once_fitting: AbstractContextManager[None] | None = None,
) -> Standing:
    """Train `model`, which is already on its device and, if need be, sharded.

    `once_fitting` is entered when the optimiser has its memory and the batch has been shown to fit.
    """
    first, *others = ranks.gather({**plan.recipe, "the number of steps": plan.steps})
    if differing := [name for other in others for name in first if other.get(name) != first[name]]:
        raise InputError(
            f"the ranks disagree about {differing[0]}",
            fix="Give every machine the same files and the same command.",
        )
    with ExitStack() as stack:
        stop = StopRequest()
        stack.enter_context(handling_stop(stop.make))
        checkpoints = stack.enter_context(closing(Checkpoints(folder.checkpoints, ranks)))
        state = State(model, workload.optimizer(model), plan.recipe)
        if checkpoint := checkpoints.newest():
            state.restore(checkpoint)
            if state.standing.step > plan.steps:
                raise InputError(
                    f"is at step {state.standing.step:,}, past the {plan.steps:,} asked for",
                    file=checkpoint.folder,
                    fix="Ask for at least that much training, or choose another output folder.",
                )
            log.info("Resuming from %s", checkpoint.folder)
        standing, history = state.standing, None
        if ranks.leader:
            history = History(folder.working, standing.history_bytes, standing.step)
            stack.enter_context(closing(history))
        replica = Replica(model, workload, ranks, placement, plan.micro_batch, stop)
        advance = stack.enter_context(
            progress.track(plan.title, plan.steps, "steps", standing.step)
        )
        loop = _Loop(
            workload, plan, ranks, placement, state, replica, checkpoints, history, stop, advance
        )
        for done, _ in enumerate(loop.steps(), 1):
            if once_fitting and done == STEPS_TO_PROVE_FIT:
                stack.enter_context(once_fitting)
    state.return_to_best()
    model.zero_grad()
    if ranks.leader:
        folder.publish_metrics()
    return standing


@dataclass(frozen=True)
class _Launched:
    """A step that the device may still be working on."""

    step: int
    size: int
    flops: int
    loss_and_norm: Readback
    ended: Instant


@dataclass
class _Loop(Generic[Share, Finding]):
    workload: Workload[Share, Finding]
    plan: Plan
    ranks: Ranks
    placement: Placement
    state: State
    replica: Replica[Share, Finding]
    checkpoints: Checkpoints
    history: History | None
    stop: StopRequest
    advance: progress.Advance

    def __post_init__(self) -> None:
        self.standing = self.state.standing
        self.saved_step = self.standing.step
        self.saved_at, self.validation_shown_at = time.monotonic(), -math.inf
        self.clock = Instant(self.placement.device)
        self.peak_flops = self.placement.peak_flops

    def steps(self) -> Iterator[None]:
        standing = self.standing
        if standing.step:
            self._pause(save=False, stopping=False)
        batches = self.workload.batches(standing.step, standing.position)
        # A step's loss is read only once the next is queued, so the device never waits for us.
        unread: _Launched | None = None
        while not self._finished():
            self.checkpoints.check()
            step, batch = standing.step + 1, next(batches)
            _seed_dropout(self.plan.seed, step, self.ranks.rank, self.placement.device)
            loss = self.replica.backward(batch)
            abandoned, stopping, save = self.ranks.any(
                loss is None, self.stop.made, self._checkpoint_due(step)
            )
            if loss is None or abandoned:
                if unread:
                    self._read(unread)
                self._stop()
            launched = self._update(step, batch, loss)
            if unread:
                self._read(unread)
                self._log()
            standing.step, standing.position, unread = step, batch.position, launched
            if stopping or save or self._validation_due():
                self._read(launched)
                self._pause(save, stopping)
                unread = None
            yield
        self.checkpoints.finish()

    def _update(self, step: int, batch: Batch[Share], loss: torch.Tensor) -> _Launched:
        optimizer = self.state.optimizer
        for group in optimizer.param_groups:
            group["lr"] = self.workload.learning_rate(step) * group.get("lr_scale", 1.0)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        if self.plan.clip_norm:
            nn.utils.clip_grads_with_norm_(weights, self.plan.clip_norm, norm)
        optimizer.step()
        if self.ranks.size > 1:
            dist.all_reduce(loss)
        figures = Readback(torch.stack([loss, whole(norm)]))
        return _Launched(step, batch.size, batch.flops, figures, Instant(self.placement.device))

    def _read(self, launched: _Launched) -> None:
        loss, norm = launched.loss_and_norm.wait().tolist()
        self._require_finite("loss", loss, launched.step)
        self._require_finite("gradient norm", norm, launched.step)
        seconds, self.clock = launched.ended.seconds_since(self.clock), launched.ended
        unit = self.workload.unit
        figures = {"loss": loss, **self.workload.describe(loss)}
        note = [f"{name} {value:.4g}" for name, value in figures.items()]
        record = {
            "step": launched.step,
            **figures,
            "learning_rate": self.workload.learning_rate(launched.step),
            "gradient_norm": norm,
            unit: launched.size,
            f"{unit}_per_second": round(launched.size / seconds, 1),
            "seconds_left": round(seconds * (self.plan.steps - launched.step)),
        }
        note.append(f"{launched.size / seconds:,.0f} {unit}/s")
        if self.peak_flops and launched.flops:
            record["mfu"] = round(launched.flops / seconds / self.peak_flops / self.ranks.size, 4)
            note.append(f"MFU {record['mfu']:.0%}")
        self.standing.record = record
        self.advance(1, ", ".join(note))

    def _pause(self, save: bool, stopping: bool) -> None:
        """With the device idle: validate, save and log the step that the run stands at."""
        if self._validation_due() and not self.standing.validation():
            self._validate()
        if stopping and not self._finished():
            self._stop()
        if save or self._finished():
            self._save()
        self._log()
        self.clock = Instant(self.placement.device)

    def _validate(self) -> None:
        self.replica.align_buffers()
        findings = []
        for batch in self.workload.validation_batches():
            findings += self.replica.assess(batch)
            if self.ranks.any(self.stop.overdue)[0]:
                # The resumed run finds this step without its validation, and does it then.
                self._stop()
        metrics = self.workload.summarise([f for some in self.ranks.gather(findings) for f in some])
        standing = self.standing
        defined = {name: value for name, value in metrics.items() if value is not None}
        for name, value in defined.items():
            self._require_finite(f"validation {name}", value, standing.step)
        standing.record |= {f"validation_{name}": value for name, value in metrics.items()}
        if rule := self.plan.keep_best:
            standing.validations_since_best += 1
            score = rule.score(defined)
            if score and score > standing.best_score:
                standing.best_step, standing.best_score = standing.step, score
                standing.validations_since_best = 0
                self.state.keep_as_best()
        if self._finished() or time.monotonic() - self.validation_shown_at > SECONDS_BETWEEN_NOTES:
            self.validation_shown_at = time.monotonic()
            figures = ", ".join(f"{name} {value:.4g}" for name, value in [*defined.items()][:5])
            log.info("Step %s: validation %s", f"{standing.step:,}", figures)

    def _save(self) -> None:
        if self.standing.step > self.saved_step:
            self.standing.history_bytes = (
                self.history.sync(self.standing.step) if self.history else 0
            )
            self.checkpoints.save(self.standing.step, *self.state.for_checkpoint())
            self.saved_step, self.saved_at = self.standing.step, time.monotonic()

    def _log(self) -> None:
        if self.history:
            self.history.write(self.standing.record)

    def _stop(self) -> NoReturn:
        self._save()
        self.checkpoints.finish()
        # torchrun kills the other ranks soon after the first one exits.
        self.ranks.barrier()
        raise Stopped(
            f"stopped by a signal, with {self.saved_step:,} of {self.plan.steps:,} steps saved",
            fix="Run the same command again to resume.",
        )

    def _require_finite(self, name: str, value: float, step: int) -> None:
        if not math.isfinite(value):
            self.checkpoints.finish()
            raise WorkError(
                f"the {name} is {value} at step {step:,}",
                fix=f"{self.checkpoints.advice()} A lower --learning-rate usually helps.",
            )

    def _finished(self) -> bool:
        rule = self.plan.keep_best
        out_of_patience = rule is not None and self.standing.validations_since_best >= rule.patience
        return self.standing.step >= self.plan.steps or out_of_patience

    def _validation_due(self) -> bool:
        step, every = self.standing.step, self.plan.validate_every
        return every > 0 and (step % every == 0 or step == self.plan.steps)

    def _checkpoint_due(self, step: int) -> bool:
        if step == self.plan.steps:
            return True
        if self.plan.checkpoint_every:
            return step % self.plan.checkpoint_every == 0
        return time.monotonic() - self.saved_at > SECONDS_BETWEEN_CHECKPOINTS


def _seed_dropout(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seeding each step afresh means that a checkpoint needs no generator state."""
    mixed = zlib.crc32(f"{seed} {step} {rank}".encode())
    # torch.manual_seed takes milliseconds, to keep a traceback for each kind of device not in use.
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)
    elif device.type != "cpu":
        torch.manual_seed(mixed)
