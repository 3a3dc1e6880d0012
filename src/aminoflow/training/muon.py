"""Muon (Jordan et al. 2024) for chosen matrices, and AdamW for all the other weights.

Muon steps along its momentum with every singular value set to about 1. The step is scaled to the
size of AdamW's (Liu et al. 2025), so that one learning rate and one weight decay serve both.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
ADAMW_STEP_RMS = 0.2
# The paper's quintic, which trades exactness for a steep start.
COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# Matrices of one shape are worked on together, up to this many elements.
MOST_STACKED = 2**26


class Muon(torch.optim.AdamW):
    """A group with `muon_parts` holds weights that are each that many matrices, one above another.

    torch's own Muon takes a matrix at a time, which a small model would spend its step launching.
    """

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if parts := group.get("muon_parts"):
                alike = defaultdict(list)
                for weight in group["params"]:
                    alike[weight.shape].append(weight)
                for shape, weights in alike.items():
                    most = max(1, MOST_STACKED // shape.numel())
                    for first in range(0, len(weights), most):
                        self._move(weights[first : first + most], parts, group)
        # It passes over weights with no gradient.
        return super().step(closure)

    @torch.no_grad()
    def _move(self, weights: Sequence[Tensor], parts: int, group: dict[str, Any]) -> None:
        gradients: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
            if not self.state[weight]:
                # AdamW loads no state that lacks a step.
                self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        stacked = torch.stack(gradients)
        matrices = stacked.unflatten(1, (parts, -1)).flatten(0, 1)
        matrices.copy_(orthogonalised(matrices))
        size = group["lr"] * ADAMW_STEP_RMS * math.sqrt(max(matrices.shape[1:]))
        torch._foreach_mul_(list(weights), 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(list(weights), stacked.unbind(), alpha=-size)


def orthogonalised(x_nrc: Tensor) -> Tensor:
    if x_nrc.shape[1] > x_nrc.shape[2]:
        return orthogonalised(x_nrc.mT).mT
    a, b, c = COEFFICIENTS
    x: Tensor = x_nrc / x_nrc.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(ITERATIONS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
