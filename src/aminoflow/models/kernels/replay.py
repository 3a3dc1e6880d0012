"""Inference as CUDA graphs, for when launching the kernels takes longer than running them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aminoflow.models.architecture import Architecture
from aminoflow.models.packing import Packed, Query, pack

# Past the last, the GPU is the slower side for all but the smallest models.
SMALL_SIZES_TOKENS = (256, 512, 768, 1024, 1536, 2048, 3072, 4096, 5120, 6144, 7168, 8192)
TOKENS_A_WINDOW = 64


class _Graph(NamedTuple):
    inputs: Packed
    graph: torch.cuda.CUDAGraph
    hidden_td: Tensor


class Replayed:
    """Stands in for `hidden`. A result is valid only for work queued before the next call.

    A batch runs in the smallest size that holds it. That needs the fused kernels, for which unused
    windows are empty and unused rows touch no others.
    """

    @torch.no_grad()
    def __init__(
        self,
        hidden: Callable[[Packed], Tensor],
        architecture: Architecture,
        device: torch.device,
        sizes_tokens: Iterable[int],
    ) -> None:
        self._hidden = hidden
        self._graphs: list[_Graph] = []
        pool = torch.cuda.graph_pool_handle()
        # Largest first, so that the others reuse its memory.
        for tokens in sorted(sizes_tokens, reverse=True):
            inputs = _room_for(tokens, architecture, device)
            hidden(inputs)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs.insert(0, _Graph(inputs, graph, hidden(inputs)))

    def __call__(self, batch: Packed) -> Tensor:
        tokens, offsets = len(batch.tokens), len(batch.window_offsets)
        for inputs, graph, hidden_td in self._graphs:
            if tokens <= len(inputs.tokens) and offsets <= len(inputs.window_offsets):
                inputs.take(batch, fill_offsets=tokens)
                graph.replay()
                return hidden_td[:tokens]
        return self._hidden(batch)


def _room_for(tokens: int, architecture: Architecture, device: torch.device) -> Packed:
    """A batch with as many tokens and windows as its graph will take."""
    query = Query(np.zeros(TOKENS_A_WINDOW, np.uint8), 0, 1)
    return pack([query] * -(-tokens // TOKENS_A_WINDOW), architecture, device)
