"""Batches as flat tokens plus offsets, with long sequences cut into overlapping windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from aminoflow.models.architecture import Architecture
from aminoflow.sequences.alphabets import Tokens


class Query(NamedTuple):
    """Tokens for the model to read, and the span of them whose outputs are wanted."""

    tokens: Tokens
    start: int
    stop: int


class Window(NamedTuple):
    """The model reads tokens `start:stop`, and answers for `keep_start:keep_stop` of them."""

    start: int
    stop: int
    keep_start: int
    keep_stop: int


def windows(query: Query, context_tokens: int) -> list[Window]:
    """Cover the query's span with full windows that overlap by at least a quarter.

    Each token is answered by the window in which it lies nearest the middle. Windows get no start
    or end token of their own: in pretraining those mark a protein's true ends only.
    """
    spare = len(query.tokens) - context_tokens
    if spare <= 0:
        return [Window(0, len(query.tokens), query.start, query.stop)]
    strides = -(-spare // (context_tokens - context_tokens // 4))
    starts = [spare * index // strides for index in range(strides + 1)]
    borders = [0, *((a + b + context_tokens) // 2 for a, b in pairwise(starts)), len(query.tokens)]
    return [
        Window(start, start + context_tokens, max(low, query.start), min(high, query.stop))
        for start, (low, high) in zip(starts, pairwise(borders), strict=True)
        if low < query.stop and high > query.start
    ]


def cost_tokens(query: Query, context_tokens: int) -> int:
    """How many tokens the query adds to a batch."""
    if len(query.tokens) <= context_tokens:
        return len(query.tokens)
    return len(windows(query, context_tokens)) * context_tokens


@dataclass(frozen=True)
class Packed:
    """T tokens in W windows, of which R rows answer N queries. Nothing is padded."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T], from 0 in each window
    mask_share: Tensor  # [T], the share of the token's window that is the mask token
    window_offsets: Tensor  # [W + 1]
    window_lengths: tuple[int, ...]  # [W], on the host, so that reading it waits for no device
    rows: Tensor  # [R], the queries' spans, in order
    row_offsets: Tensor  # [N + 1], into `rows`

    def each(self, hidden_td: Tensor) -> Tensor:
        """[R, D]: the vector of every token in the queries' spans."""
        return hidden_td.index_select(0, self.rows)

    def mean(self, hidden_td: Tensor) -> Tensor:
        """[N, D]: the mean over each query's span."""
        return functional.embedding_bag(
            self.rows, hidden_td, self.row_offsets, mode="mean", include_last_offset=True
        )

    def take(self, batch: "Packed", fill_offsets: int) -> None:
        """Copy in what the encoder reads of a batch that is no larger, for a CUDA graph."""
        tokens = len(batch.tokens)
        self.tokens[:tokens] = batch.tokens
        self.positions[:tokens] = batch.positions
        self.mask_share[:tokens] = batch.mask_share
        self.window_offsets.fill_(fill_offsets)[: len(batch.window_offsets)] = batch.window_offsets


def pack(queries: Sequence[Query], architecture: Architecture, device: torch.device) -> Packed:
    pieces: list[Tokens] = []
    first_rows, kept, total = [], [], 0
    for query in queries:
        for window in windows(query, architecture.context_tokens):
            pieces.append(query.tokens[window.start : window.stop])
            first_rows.append(total + window.keep_start - window.start)
            kept.append(window.keep_stop - window.keep_start)
            total += window.stop - window.start
    tokens = np.concatenate(pieces)
    lengths = [len(piece) for piece in pieces]
    offsets = _offsets(lengths)
    masks = np.add.reduceat(tokens == architecture.alphabet.mask, offsets[:-1], dtype=np.int32)
    return Packed(
        tokens=upload(tokens.astype(np.int32), device),
        positions=upload(_ranges([0] * len(lengths), lengths), device),
        mask_share=upload(np.repeat((masks / lengths).astype(np.float32), lengths), device),
        window_offsets=upload(offsets, device),
        window_lengths=tuple(lengths),
        rows=upload(_ranges(first_rows, kept), device),
        row_offsets=upload(_offsets([query.stop - query.start for query in queries]), device),
    )


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    # A copy from unpinned memory would wait for all the work already queued on the GPU.
    return tensor.pin_memory().to(device, non_blocking=True)


def _offsets(lengths: Sequence[int]) -> NDArray[np.int32]:
    return np.cumsum([0, *lengths], dtype=np.int32)


def _ranges(starts: Sequence[int], lengths: Sequence[int]) -> NDArray[np.int32]:
    """`range(start, start + length)` for each pair, end to end."""
    offsets = _offsets(lengths)
    shifts = np.repeat(np.array(starts, np.int32) - offsets[:-1], lengths)
    return np.arange(offsets[-1], dtype=np.int32) + shifts
