"""Everything that a run must remember to carry on as if it had never stopped."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from aminoflow.errors import InputError
from aminoflow.training.checkpoints import Checkpoint
from aminoflow.training.history import Record


@dataclass(kw_only=True)
class Standing:
    """The part of the state that is not tensors."""

    recipe: dict[str, Any]
    step: int = 0
    position: int = 0
    record: Record = field(default_factory=dict)
    """The metrics of `step`, which may still await its validation and its line in the history."""
    history_bytes: int = 0
    """How much of the history comes before that line."""
    best_step: int = 0
    best_score: list[float] = field(default_factory=list)
    validations_since_best: int = 0

    def validation(self) -> dict[str, float | None]:
        """The validation metrics of `step`, if it has any."""
        prefix = "validation_"
        return {k.removeprefix(prefix): v for k, v in self.record.items() if k.startswith(prefix)}


class State:
    def __init__(self, model: nn.Module, optimizer: Optimizer, recipe: Mapping[str, Any]) -> None:
        self.model, self.optimizer = model, optimizer
        self.standing = Standing(recipe=json.loads(json.dumps(recipe)))
        self._best: dict[str, Tensor] = {}

    def keep_as_best(self) -> None:
        # The old copy goes first, or both would need room.
        self._best.clear()
        self._best = {name: tensor.clone() for name, tensor in self._changing().items()}

    @torch.no_grad()
    def return_to_best(self) -> None:
        changing = self._changing()
        for name, tensor in self._best.items():
            changing[name].copy_(tensor)

    def for_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self._tensors(), asdict(self.standing)

    def restore(self, checkpoint: Checkpoint) -> None:
        _require_same_recipe(checkpoint, self.standing.recipe)
        self.standing = Standing(**checkpoint.state)
        if self.standing.best_step:
            self.keep_as_best()
        # An optimiser makes its state at its first step, so the slots to read into are made here.
        names = {weight: name for name, weight in self.model.named_parameters()}
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        index_of = {names[weight]: index for index, weight in enumerate(weights)}
        slots: dict[int, dict[str, Tensor]] = {}
        for stored, shape in checkpoint.shapes.items():
            if stored.startswith("optimizer/"):
                _, name, slot = stored.split("/")
                index = index_of[name]
                empty = torch.zeros_like(weights[index]) if shape else torch.zeros(())
                slots.setdefault(index, {})[slot] = empty
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": slots})
        tensors = self._tensors()
        if {name: list(tensor.shape) for name, tensor in tensors.items()} != checkpoint.shapes:
            raise InputError(
                "holds other tensors than this model has",
                file=checkpoint.folder,
                fix="Choose another output folder.",
            )
        checkpoint.read_into(tensors)

    def _changing(self) -> dict[str, Tensor]:
        """Frozen weights come from the starting model, which the recipe names, so they stay out."""
        frozen = {name for name, w in self.model.named_parameters() if not w.requires_grad}
        return {name: t for name, t in self.model.state_dict().items() if name not in frozen}

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {f"model/{name}": tensor for name, tensor in self._changing().items()}
        tensors |= {f"best/{name}": tensor for name, tensor in self._best.items()}
        for name, weight in self.model.named_parameters():
            slots = self.optimizer.state.get(weight, {})
            tensors |= {f"optimizer/{name}/{slot}": value for slot, value in slots.items()}
        return tensors


def _require_same_recipe(checkpoint: Checkpoint, recipe: Mapping[str, Any]) -> None:
    before = checkpoint.state["recipe"]

    def shown(value: object) -> object:
        return "the default" if value is None else value

    changes = [
        f"{name} was {shown(before.get(name))} and is now {shown(recipe.get(name))}"
        for name in {**before, **recipe}
        if before.get(name) != recipe.get(name)
    ]
    if changes:
        raise InputError(
            f"belongs to a different run: {'; '.join(changes)}",
            file=checkpoint.folder,
            fix="Repeat the earlier settings to resume. To start afresh, choose another output "
            f"folder or delete {checkpoint.folder.parent}.",
        )
