"""The encoder's forward and backward passes as CUDA graphs.

A block has some fifty kernels, and a small model, a small batch or FP8 runs them faster than Python
launches them. Batches are rounded up to a few sizes, and each size is captured when it first comes.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from aminoflow.models.packing import Packed

log = logging.getLogger(__name__)

# A batch and the rows of it that are wanted, if not all, to their hidden vectors.
Encode = Callable[[Packed, Tensor | None], Tensor]

GRAIN_TOKENS = 256
# A sixth, which holds pretraining's 15% of the tokens in nearly every batch.
TOKENS_A_ROW = 6
# Graphs keep their memory, and validation and the heads need some too. So do the sum of
# a step's gradients and the best epoch's weights.
SPARE_MEMORY_SHARE, SPARE_COPIES = 0.08, 2


class _Size(NamedTuple):
    tokens: int
    windows: int
    rows: int | None


class ReplayedTraining:
    """Stands in for `encode`. Each result's backward pass must come before the next call."""

    def __init__(self, encode: Encode, modules: Sequence[nn.Module]) -> None:
        """`modules` hold, as their own, all the weights that `encode` trains."""
        self._encode = encode
        self._slots = [
            (module, name)
            for module in modules
            for name, weight in module.named_parameters(recurse=False)
            if weight.requires_grad
        ]
        self._weights: list[Tensor] = [getattr(module, name) for module, name in self._slots]
        self._passes: dict[_Size, _Passes] = {}
        self._last: _Passes | None = None
        self._has_room = True

    def __call__(self, batch: Packed, rows: Tensor | None) -> Tensor:
        if self._has_room:
            try:
                self._keep_gradients()
                self._last = self._passes_for(_size_for(batch, rows), batch)
            except RuntimeError as error:
                # Lack of memory comes in several forms. Any other fault will show again below.
                log.info("Carrying on without CUDA graphs: %s", str(error).partition(". ")[0])
            else:
                hidden: Tensor = _Replay.apply(self._last, batch, rows, *self._weights)
                return hidden
            self._last, self._has_room = None, False
            self._passes.clear()
            torch.cuda.empty_cache()
        return self._encode(batch, rows)

    def _keep_gradients(self) -> None:
        """A step's first gradients are left where the graph wrote them, until another pass runs."""
        if self._last:
            for weight, written in zip(self._weights, self._last.gradients, strict=True):
                if weight.grad is not None and weight.grad.data_ptr() == written.data_ptr():
                    weight.grad = weight.grad.clone()
        self._last = None

    def _passes_for(self, size: _Size, batch: Packed) -> "_Passes":
        if size not in self._passes:
            # All share the first one's memory, which a larger batch could not make use of.
            if all(size.tokens > other.tokens for other in self._passes):
                self._passes.clear()
            pool = next((passes.forward.pool() for passes in self._passes.values()), None)
            with self._stand_in_weights() as weights:
                self._passes[size] = _capture(self._encode, weights, size, batch, pool)
            free, total = torch.cuda.mem_get_info()
            copies = SPARE_COPIES * sum(weight.nbytes for weight in self._weights)
            if free < SPARE_MEMORY_SHARE * total + copies:
                raise torch.OutOfMemoryError("they would leave too little memory")
        return self._passes[size]

    @contextmanager
    def _stand_in_weights(self) -> Iterator[list[Tensor]]:
        """Autograd ties a weight to the stream of its first use, which spoils a capture."""
        stand_ins: list[Tensor] = [nn.Parameter(weight.detach()) for weight in self._weights]
        try:
            for (module, name), weight in zip(self._slots, stand_ins, strict=True):
                setattr(module, name, weight)
            yield stand_ins
        finally:
            for (module, name), weight in zip(self._slots, self._weights, strict=True):
                setattr(module, name, weight)


def _size_for(batch: Packed, rows: Tensor | None) -> _Size:
    def round_up(count: int, grain: int) -> int:
        return -(-count // grain) * grain

    tokens = round_up(len(batch.tokens), GRAIN_TOKENS)
    return _Size(
        tokens,
        # One more window holds the padding.
        round_up(len(batch.window_lengths) + 1, max(16, tokens // GRAIN_TOKENS)),
        None if rows is None else round_up(len(rows), tokens // TOKENS_A_ROW),
    )


@dataclass(frozen=True)
class _Passes:
    inputs: Packed
    forward: torch.cuda.CUDAGraph
    hidden: Tensor
    d_hidden: Tensor
    backward: torch.cuda.CUDAGraph
    gradients: list[Tensor]


def _capture(
    encode: Encode, weights: Sequence[Tensor], size: _Size, like: Packed, pool: Any
) -> _Passes:
    inputs = replace(
        like,
        tokens=like.tokens.new_zeros(size.tokens),
        positions=like.positions.new_zeros(size.tokens),
        mask_share=like.mask_share.new_zeros(size.tokens),
        window_lengths=(size.tokens,),
        window_offsets=like.window_offsets.new_zeros(size.windows + 1),
        rows=like.rows.new_zeros(size.rows or 0),
    )
    forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(forward, pool, capture_error_mode="thread_local"):
        hidden = encode(inputs, inputs.rows if size.rows else None)
        # The padding's rows keep these zeros, and so add nothing to any gradient.
        d_hidden = torch.zeros_like(hidden)
    with torch.cuda.graph(backward, forward.pool(), capture_error_mode="thread_local"):
        gradients = torch.autograd.grad(hidden, weights, d_hidden)
    hidden, d_hidden, *lent = (_lend(x, forward) for x in (hidden, d_hidden, *gradients))
    return _Passes(inputs, forward, hidden, d_hidden, backward, lent)


class _Loan:
    def __init__(self, tensor: Tensor, graph: torch.cuda.CUDAGraph) -> None:
        self.__cuda_array_interface__ = cast(Any, tensor.detach()).__cuda_array_interface__
        self.keeps_the_memory = graph


def _lend(tensor: Tensor, graph: torch.cuda.CUDAGraph) -> Tensor:
    """The same memory, which later captures may use too. Else each would keep its own gradients."""
    return torch.as_tensor(_Loan(tensor, graph), device=tensor.device)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: _Passes, batch: Packed, rows: Tensor | None, *weights: Tensor
    ) -> Tensor:
        inputs, tokens = passes.inputs, len(batch.tokens)
        inputs.take(batch, fill_offsets=len(inputs.tokens))
        if rows is not None:
            inputs.rows.copy_(functional.pad(rows, (0, len(inputs.rows) - len(rows))))
        passes.forward.replay()
        ctx.passes = passes
        return passes.hidden[: tokens if rows is None else len(rows)]

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
        passes, ctx.passes = ctx.passes, None
        passes.d_hidden[: len(d_hidden)] = d_hidden
        passes.backward.replay()
        return None, None, None, *(gradient.detach() for gradient in passes.gradients)
