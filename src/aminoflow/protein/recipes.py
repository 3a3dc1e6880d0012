"""The published pretraining recipes."""

from dataclasses import dataclass, replace

from aminoflow.choices import Optimizer
from aminoflow.models.architecture import PRESETS, Architecture
from aminoflow.sequences.alphabets import ESM1NV
from aminoflow.training.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int
    batch_tokens: int
    learning_rate: float
    warmup_steps: int
    optimizer: Optimizer = "adamw"
    weight_decay: float = 0.01
    clip_norm: float | None = None
    cosine: bool = False
    decay_share: float = 0.9
    """The rate falls to a tenth over this share of the run, and stays there."""

    def schedule(self) -> Schedule:
        decay_end = round(self.decay_share * self.steps)
        return Schedule(self.learning_rate, self.warmup_steps, decay_end, 0.1, self.cosine)


# Lin et al. 2022, sections A.2.2 to A.2.4.
_ESM2 = Recipe(steps=500_000, batch_tokens=2**21, learning_rate=4e-4, warmup_steps=2000)
_ESM2_3B = replace(_ESM2, clip_norm=1.0)
_ESM2_15B = replace(
    _ESM2_3B, steps=270_000, batch_tokens=3_200_000, learning_rate=1.6e-4, weight_decay=0.1
)
# BioNeMo 1.x. Its batch is 64 sequences, taken here as 256 tokens each.
_ESM1NV = Recipe(
    steps=1_000_000,
    batch_tokens=64 * 256,
    learning_rate=2e-4,
    warmup_steps=500,
    clip_norm=1.0,
    cosine=True,
    decay_share=0.95,
)
_TINY = Recipe(steps=1000, batch_tokens=4096, learning_rate=2e-3, warmup_steps=100, clip_norm=1.0)


def recipe_for(architecture: Architecture, warm_start: bool, steps: int | None) -> Recipe:
    """The recipe of the model's family and size, fitted to a run of `steps`."""
    if architecture.alphabet == ESM1NV:
        recipe = _ESM1NV
    elif architecture.width <= PRESETS["tiny"].architecture.width:
        recipe = _TINY
    elif architecture.width < PRESETS["esm2-3b"].architecture.width:
        recipe = _ESM2
    else:
        recipe = (
            _ESM2_3B if architecture.width < PRESETS["esm2-15b"].architecture.width else _ESM2_15B
        )
    steps = steps or recipe.steps
    return replace(
        recipe,
        steps=steps,
        warmup_steps=min(recipe.warmup_steps, steps // 10),
        # Trained weights carry on from the rate at which their own run ended.
        learning_rate=recipe.learning_rate / 10 if warm_start else recipe.learning_rate,
    )
